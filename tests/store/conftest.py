import json
import os
import struct
import sys
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from support.hub import Conduct, mock_hub

from llamahybrid._cli import list as list_command
from llamahybrid._cli import pull, rm


class Site:
    """A stand-in hub with this process as its client. Its models have a text for their weights."""

    def __init__(self, folder, capsys):
        self.folder, self.cache = folder, folder / "home" / "hub"
        self.files, self.conduct, self._capsys = {}, Conduct(), capsys

    def upload(self, *names, text="first", without=()):
        """Makes a commit, and returns its id."""
        self.conduct.history[self.conduct.commit] = dict(self.files)
        self.conduct.commit = commit = f"{len(self.conduct.history):x}".ljust(40, "c")
        for number, name in enumerate(names):
            self.files[name] = path = self.folder / f"{commit}-{number}"
            header = struct.pack("<4sIQQ", b"GGUF", 3, 0, 0)
            path.write_bytes(header + f"|{name}|{text}".encode().ljust(976))
        for name in without:
            del self.files[name]
        return commit

    @staticmethod
    def text_of(path):
        return Path(path).read_bytes().rpartition(b"|")[2].decode().strip()

    def _printed(self, command, words):
        self._capsys.readouterr()
        command.main(words)
        return self._capsys.readouterr().out

    def pull(self, *words):
        return self._printed(pull, words).splitlines()[0]

    def rm(self, *words):
        return self._printed(rm, words)

    def list(self):
        return self._printed(list_command, [])

    def rows(self):
        return {row["name"]: row for row in json.loads(self._printed(list_command, ["--json"]))}

    def kept(self):
        return sorted({path.name for path in self.cache.rglob("*.gguf")})

    def bytes_kept(self):
        files = (path for path in self.cache.rglob("*") if path.is_file() and not path.is_symlink())
        return sum(path.stat().st_size for path in files if path.read_bytes().startswith(b"GGUF"))


@pytest.fixture(scope="session")
def _client():
    """One client for all, as making one takes longer than a test. It has no proxy."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if "proxy" in name.lower()]:
            patch.delenv(name)
        huggingface_hub.close_session()
        huggingface_hub.get_session()
    yield
    huggingface_hub.close_session()


@pytest.fixture
def site(_client, tmp_path, capsys, monkeypatch):
    site = Site(tmp_path, capsys)
    with mock_hub(site.files, site.cache.parent, site.conduct) as site.environment:
        address = site.environment["HF_ENDPOINT"]
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(site.cache),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.delenv("LLAMA_CACHE", raising=False)
        monkeypatch.setattr(sys, "stdin", None)
        yield site


@pytest.fixture(params=["links", "copies"])
def either_layout(request, monkeypatch):
    """Windows seldom allows symbolic links."""
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", request.param == "copies")
