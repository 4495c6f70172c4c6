"""atheris's entry to one of the Python parsers: NAME, then libFuzzer's flags."""

import gc
import sys
from pathlib import Path
from types import FunctionType

import atheris
from support import parsers

name, *flags = sys.argv[1:]
sample, check = parsers.all_in(Path.cwd())[name]
Path(name).mkdir(exist_ok=True)
Path(name, "sample").write_bytes(sample)
# Only our own functions: instrumenting all that is imported takes over a minute.
for each in gc.get_objects():
    if type(each) is FunctionType and str(each.__module__).startswith("llamahybrid"):
        atheris.instrument_func(each)
atheris.Setup(
    [sys.argv[0], name, *flags], lambda data: parsers.survives(check, Path("given"), data)
)
atheris.Fuzz()
