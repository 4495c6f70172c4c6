"""A stand-in for the Hugging Face hub, on loopback."""

import contextlib
import hashlib
import http.server
import json
import os
import threading
import urllib.parse

COMMIT = "0" * 40


@contextlib.contextmanager
def mock_hub(files, cache):
    """Serves `files` (name to path) as any repository. Yields the environment of a client."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def body(self):
            path = urllib.parse.unquote(urllib.parse.urlparse(self.path).path)
            if "/tree/" in path:
                entries = [
                    {"type": "file", "path": name, "size": 1, "oid": COMMIT} for name in files
                ]
                return json.dumps(entries).encode()
            name = path.partition("/resolve/")[2].partition("/")[2]
            return files[name].read_bytes() if name in files else None

        def do_HEAD(self):
            body = self.body()
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", len(body or b""))
            self.send_header("ETag", f'"{hashlib.sha256(body or b"").hexdigest()}"')
            self.send_header("X-Repo-Commit", COMMIT)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body() or b"")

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
