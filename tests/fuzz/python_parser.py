"""atheris's entry to one of the Python parsers: NAME, then libFuzzer's flags."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["llamahybrid"]):
    from support import parsers

name, *flags = sys.argv[1:]
sample, check = parsers.all_in(Path.cwd())[name]
Path(name).mkdir(exist_ok=True)
Path(name, "sample").write_bytes(sample)
atheris.instrument_all()
atheris.Setup(
    [sys.argv[0], name, *flags], lambda data: parsers.survives(check, Path("given"), data)
)
atheris.Fuzz()
