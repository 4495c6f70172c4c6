"""Text from a model or a file, in a form that cannot command a terminal."""

from __future__ import annotations

import re

# With the lone surrogates that stand for a file name's undecodable bytes.
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: object) -> str:
    """With each control character but a tab or a newline spelled as Python spells it."""
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))
