"""A local stand-in for the Hub."""

import base64
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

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


@contextmanager
def serving(folder, commit="c" * 40):
    """Serve `folder` as every repository. Yield a `before` that points a rank there, and who has asked for what."""
    requests = []
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            _, rank, path = urlsplit(self.path).path.split("/", 2)
            requests.append((int(rank), path))
            status, headers = 200, {"X-Repo-Commit": commit}
            if "/tree/" in path:
                tree = [
                    {"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files
                ]
                body = json.dumps(tree).encode()
            elif path.startswith("api/"):
                listed = [{"rfilename": name} for name in files]
                body = json.dumps({"id": "someone/tiny", "sha": commit, "siblings": listed}).encode()
            elif (name := path.split("/", 4)[-1]) in files:
                body, headers["ETag"] = files[name], digests[name]
            else:
                status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    port = server.server_port
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def use_stand_in(rank):
        constants.HF_HUB_OFFLINE = False
        constants.ENDPOINT = f"http://127.0.0.1:{port}/{rank}"
        constants.HUGGINGFACE_CO_URL_TEMPLATE = constants.ENDPOINT + "/{repo_id}/resolve/{revision}/{filename}"

    yield use_stand_in, requests
    server.shutdown()
