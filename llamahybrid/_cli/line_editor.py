"""What the user types into `llamahybrid chat`, in the same way on every system."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator

from prompt_toolkit import PromptSession
from prompt_toolkit.history import History
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from llamahybrid._cli.conversation import notes
from llamahybrid._formats import chats
from llamahybrid._store.folders import cache_folder

if sys.platform == "win32":
    import msvcrt

QUOTES = '"""'


class _History(History):
    """A chat goes on without one where the cache directory cannot be used."""

    def __init__(self) -> None:
        super().__init__()
        self._path = cache_folder("chat-history")

    def load_history_strings(self) -> Iterable[str]:
        with contextlib.suppress(OSError):
            yield from reversed(chats.load_history(self._path))

    def store_string(self, string: str) -> None:
        with contextlib.suppress(OSError):
            chats.add_to_history(self._path, _whole_characters(string))


def _whole_characters(typed: str) -> str:
    """A console of Windows delivers an emoji as two halves."""
    return typed.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _key_bindings() -> KeyBindings:
    bindings = KeyBindings()
    bindings.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
    if sys.platform == "win32":

        @bindings.add("enter")
        def end_line(event: KeyPressEvent) -> None:
            """Older consoles do not mark a paste, but its next key is already waiting."""
            if event.key_processor.input_queue or msvcrt.kbhit():
                event.current_buffer.insert_text("\n")
            else:
                event.current_buffer.validate_and_handle()

    return bindings


def is_open(turn: str) -> bool:
    """Whether it begins with triple quotes, and they are not closed yet."""
    return turn.lstrip().startswith(QUOTES) and turn.count(QUOTES) == 1


def is_available() -> bool:
    """On Windows the editor can draw only on the standard output."""
    return sys.stdin.isatty() and (sys.platform != "win32" or sys.stdout.isatty())


def typed_turns() -> Iterator[str]:
    """Until Ctrl+D. A paste is one turn, however many lines it has."""
    # Only menus need the cursor's position, and not every terminal answers when asked for it.
    os.environ.setdefault("PROMPT_TOOLKIT_NO_CPR", "1")
    session: PromptSession[str] = PromptSession(
        history=_History(),
        key_bindings=_key_bindings(),
        output=create_output(always_prefer_tty=True),
        enable_suspend=True,
    )
    notes.print("Ctrl+C stops a reply, /help lists the commands, and /exit leaves.")
    while True:
        try:
            notes.print()
            turn = session.prompt([("ansigreen", "> ")])
            while is_open(turn) or turn.endswith("\\"):
                turn = f"{turn if is_open(turn) else turn[:-1]}\n{session.prompt('  ')}"
        except KeyboardInterrupt:
            notes.print("/exit or Ctrl+D leaves.")
        except EOFError:
            return
        else:
            yield _whole_characters(turn)
