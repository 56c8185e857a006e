"""A local stand-in for the Hub."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants

TOKEN = "hf_thisIsNotARealToken"


@contextmanager
def stand_in_hub():
    """Yield a `before` that points a rank at the stand-in, and the files that are committed to it."""
    files = {}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status, answer = self.rfile.read(int(self.headers["Content-Length"])), 200, {}
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                status, answer = 401, {"error": f"Invalid credentials: {self.headers['Authorization']}"}
            elif self.path == "/api/repos/create":
                answer = {"url": f"{endpoint}/someone/{json.loads(body)['name']}"}
            elif "/preupload/" in self.path:
                listed = json.loads(body)["files"]
                answer = {
                    "files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in listed]
                }
            elif "/commit/" in self.path:
                lines = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
                files.update({line["path"]: base64.b64decode(line["content"]) for line in lines})
                answer = {"commitUrl": f"{endpoint}/someone/out/commit/1", "commitOid": "1"}
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    endpoint = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def use_stand_in(rank):
        constants.ENDPOINT = endpoint

    yield use_stand_in, files
    server.shutdown()
