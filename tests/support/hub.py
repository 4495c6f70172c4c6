"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import dataclasses
import hashlib
import http.server
import json
import os
import re
import threading
import urllib.parse


@dataclasses.dataclass
class Conduct:
    """How the hub behaves; a test may change it between commands."""

    commit: str = "0" * 40
    token: str | None = None  # which makes the repository gated
    last_byte: int | None = None  # every download is dropped there
    stall: threading.Event | None = None  # it waits for this before dropping one
    n_sent: int = 0  # bytes, of parts that were asked for by both their ends
    starts: list = dataclasses.field(default_factory=list)  # the offsets of the downloads


@contextlib.contextmanager
def mock_hub(files, cache, conduct=None):
    """Serves `files` (name to path) as any repository. Yields the environment of a client."""
    conduct = conduct or Conduct()

    class Handler(http.server.BaseHTTPRequestHandler):
        def begin(self, status, size, **headers):
            self.send_response(status)
            for name, value in {
                "Content_Length": size,
                "X_Repo_Commit": conduct.commit,
                **headers,
            }.items():
                self.send_header(name.replace("_", "-"), value)
            self.end_headers()

        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
            name = path.partition("/resolve/")[2].partition("/")[2]
            if "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": file.stat().st_size, "oid": "0"}
                    for name, file in files.items()
                ]
                self.begin(200, len(body := json.dumps(entries).encode()))
                self.wfile.write(body)
            elif conduct.token and self.headers["Authorization"] != f"Bearer {conduct.token}":
                self.begin(401, 0, X_Error_Code="GatedRepo")
            elif name not in files:
                self.begin(404, 0)
            elif part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                self.send_part(files[name], *map(int, part.groups()))
            else:
                self.send_file(files[name].read_bytes())

        do_HEAD = do_GET

        def send_part(self, path, first, last):
            with path.open("rb") as file:
                file.seek(first)
                self.begin(206, len(body := file.read(last + 1 - first)))
            conduct.n_sent += len(body)
            self.wfile.write(body)

        def send_file(self, body):
            start = int(self.headers.get("Range", "=0-").partition("=")[2].partition("-")[0])
            part = {"Content_Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
            self.begin(
                206 if start else 200,
                len(body) - start,
                ETag=f'"{hashlib.sha256(body).hexdigest()}"',
                **part,
            )
            if self.command == "GET":
                conduct.starts.append(start)
                self.wfile.write(body[start : conduct.last_byte])
                if conduct.stall:
                    conduct.stall.wait(60)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        kept = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith("HF_") and "proxy" not in k.lower()
        }
        try:
            yield kept | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(cache),
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
        finally:
            server.shutdown()
