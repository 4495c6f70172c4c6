"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import dataclasses
import functools
import hashlib
import http.server
import json
import os
import re
import threading
import urllib.parse

PAGE = 8  # files in one part of a listing
LARGEST_HASHED = 1 << 26  # the larger ones are hollow, and only their headers are read


@dataclasses.dataclass
class Conduct:
    """How the hub behaves; a test may change it between commands."""

    commit: str = "0" * 40  # of the main branch
    history: dict = dataclasses.field(default_factory=dict)  # the files of each earlier commit
    refs: dict = dataclasses.field(default_factory=dict)  # other branches and tags, to commits
    token: str | None = None  # which makes the repository gated
    fault: int | str | None = None  # a status, "stall" or "trickle", for the requests that
    faulty_path: str = ""  # have this in their path
    last_byte: int | None = None  # every download is dropped there
    ignores_ranges: bool = False
    on_download: object = None  # called after each, before its connection is closed
    over: threading.Event = dataclasses.field(default_factory=threading.Event)
    n_sent: int = 0  # bytes, of parts that were asked for by both their ends
    starts: list = dataclasses.field(default_factory=list)  # the offsets of the downloads


@functools.cache
def sha256(path):
    content = path.read_bytes() if path.stat().st_size < LARGEST_HASHED else bytes(path)
    return hashlib.sha256(content).hexdigest()


def tree_entry(name, path):
    size = path.stat().st_size
    lfs = {"oid": sha256(path), "size": size, "pointerSize": 130}
    return {"type": "file", "path": name, "size": size, "oid": "0" * 40, "lfs": lfs}


@contextlib.contextmanager
def mock_hub(files, cache, conduct=None):
    """Serves `files` (name to path) as any repository but no/such-repo. Yields a client's environment."""
    conduct = conduct or Conduct()

    class Handler(http.server.BaseHTTPRequestHandler):
        commit = ""

        def begin(self, status, size, **headers):
            self.send_response(status)
            for name, value in {
                "Content_Length": size,
                "X_Repo_Commit": self.commit,
                **headers,
            }.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()

        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
            asked = re.search(r"(?s)/(tree|resolve|revision)/([^/]+)/?(.*)", path)
            kind, revision, name = asked.groups() if asked else ("revision", "main", "")
            self.commit = (conduct.refs | {"main": conduct.commit}).get(revision, revision)
            held = (conduct.history | {conduct.commit: files}).get(self.commit)
            if conduct.fault and conduct.faulty_path in path:
                self.fail(conduct.fault)
            elif "no/such-repo" in path:
                self.begin(401, 0, X_Error_Code="RepoNotFound")
            elif held is None:
                self.begin(404, 0, X_Error_Code="RevisionNotFound")
            elif kind == "revision":
                self.send_json({"id": "a/b", "sha": self.commit})
            elif kind == "tree":
                self.send_page([tree_entry(*each) for each in held.items()])
            elif conduct.token and self.headers["Authorization"] != f"Bearer {conduct.token}":
                self.begin(401, 0, X_Error_Code="GatedRepo")
            elif name not in held:
                self.begin(404, 0, X_Error_Code="EntryNotFound")
            elif not conduct.ignores_ranges and (
                part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            ):
                self.send_part(held[name], *map(int, part.groups()))
            else:
                self.send_file(held[name])

        do_HEAD = do_GET

        def handle(self):
            with contextlib.suppress(ConnectionError):  # clients give up
                super().handle()

        def fail(self, fault):
            if fault == "stall":
                conduct.over.wait(120)
            elif fault == "trickle":
                self.begin(200, 1200)
                while not conduct.over.wait(0.1):
                    self.wfile.write(b" ")
            else:
                self.begin(fault, 0, Retry_After=300)

        def send_page(self, entries):
            path, _, first = self.path.partition("&cursor=")
            end = (first := int(first or 0)) + PAGE
            link = f'<http://{self.headers["Host"]}{path}&cursor={end}>; rel="next"'
            self.send_json(entries[first:end], **({"Link": link} if entries[end:] else {}))

        def send_json(self, value, **headers):
            self.begin(200, len(body := json.dumps(value).encode()), **headers)
            self.wfile.write(body)

        def send_part(self, path, first, last):
            with path.open("rb") as file:
                file.seek(first)
                self.begin(206, len(body := file.read(last + 1 - first)))
            conduct.n_sent += len(body)
            self.wfile.write(body)

        def send_file(self, path):
            body = path.read_bytes()
            start = int(self.headers.get("Range", "=0-").partition("=")[2].partition("-")[0])
            part = {"Content_Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
            self.begin(
                206 if start else 200,
                len(body) - start,
                ETag=f'"{sha256(path)}"',
                **part,
            )
            if self.command == "GET":
                conduct.starts.append(start)
                self.wfile.write(body[start : conduct.last_byte])
                if conduct.on_download:
                    conduct.on_download()

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        kept = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("HF_", "LLAMA_CACHE")) and "proxy" not in k.lower()
        }
        try:
            yield kept | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(cache),
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
        finally:
            conduct.over.set()
            server.shutdown()
