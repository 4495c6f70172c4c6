"""What an editor and a type checker make of the public class."""

import ast
import inspect
import itertools
import pydoc
import re
import subprocess
import sys

from support import ROOT
from test_manual import PAGES, blocks

from llamahybrid import Llama
from llamahybrid._compat import options

PROGRAM = """
from typing_extensions import assert_type
from llamahybrid import CacheStats, DraftConfig, Llama
from llamahybrid.llama_types import ChatCompletionRequestMessage, CreateChatCompletionResponse

messages: list[ChatCompletionRequestMessage] = [{"role": "user", "content": "Hello"}]
with Llama("model.gguf", n_ctx=4096, type_k="q8_0", draft=DraftConfig("mtp", n_max=2)) as llm:
    reply = llm.create_chat_completion(messages, max_tokens=3)
    assert_type(reply, CreateChatCompletionResponse)
    assert_type(reply["choices"][0]["message"]["content"], str | None)
    assert_type(reply["timings"]["prompt_ms"], float)
    assert_type(reply["usage"]["prompt_tokens_details"]["cached_tokens"], int)
    messages.append(reply["choices"][0]["message"])
    assert_type(llm.count_chat_tokens(messages), int)
    assert_type(llm.rerank("a", ["b"])["results"][0]["relevance_score"], float)
    for chunk in llm.create_chat_completion([{"role": "user", "content": "Hi"}], stream=True):
        print(chunk["choices"][0]["delta"].get("content"))
    assert_type(llm("Once", stop=["."])["choices"][0]["text"], str)
    assert_type(next(llm.generate(llm.tokenize(b"a"), temp=0)), int)
    assert_type(llm.cache_stats().hit_rate, float)
    assert_type(llm.draft_stats().accepted, int)
    assert_type(llm.plan.placement, str)
    assert_type(llm.cache_stats(), CacheStats)
    assert_type(llm.create_chat_completions([messages])[0], CreateChatCompletionResponse)

    async def serve() -> None:
        assert_type(await llm.acreate_chat_completion(messages), CreateChatCompletionResponse)
        async for part in await llm.acreate_completion("Once", stream=True):
            assert_type(part["choices"][0]["text"], str)

    Llama("model.gguf", n_ctx="big")  # type: ignore[arg-type]
    Llama("model.gguf", nctx=1)  # type: ignore[call-arg]
    llm("Once", max_tokns=3)  # type: ignore[call-overload]
    llm.create_chat_completion(messages, max_tokns=3)  # type: ignore[call-overload]
    reply["choises"]  # type: ignore[typeddict-item]
"""


# The manual annotates no more than a reader needs.
AS_USERS_WRITE = "# mypy: allow-untyped-defs, allow-untyped-calls\n"
# `install()` makes it at run time.
CONFIG = """
[mypy]
[mypy-llama_cpp.*]
follow_imports = skip
ignore_missing_imports = True
"""


def test_mypy_accepts_the_manual_and_a_program_and_rejects_its_mistakes(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    for page in PAGES:
        code = AS_USERS_WRITE + "\n".join(blocks(page, "python"))
        (tmp_path / f"page_{page.stem.replace('-', '_')}.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-m", "mypy", "--strict", "."]  # a needless ignore fails
    command += ["--cache-dir", ROOT / ".mypy_cache/program"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_every_argument_is_documented_where_an_editor_shows_it():
    described = set()
    for kind in ast.parse(inspect.getsource(options)).body:
        if isinstance(kind, ast.ClassDef) and kind.name != "RetiredOptions":
            for field, after in itertools.pairwise([*kind.body, None]):
                if isinstance(field, ast.AnnAssign):
                    assert isinstance(after, ast.Expr), field.target.id
                    described.add(field.target.id)
    for name, member in vars(Llama).items():
        method = getattr(member, "__func__", member)
        if inspect.isfunction(method) and (name == "__init__" or not name.startswith("_")):
            named = {*itertools.chain(*re.findall(r"(?m)^ +(\w+):|`(\w+)`", method.__doc__))}
            shared = set() if name == "__init__" else described
            arguments = inspect.signature(method).parameters.keys()
            assert not arguments - named - shared - {"self", "cls", "options", "kwargs"}, name


def test_help_gives_our_defaults():
    assert "n_ctx: 'int | None' = None" in pydoc.render_doc(Llama.__init__)
    assert all(
        getattr(Llama, name).__doc__ for name in ("__init__", "__call__", "create_chat_completion")
    )
