"""A Hugging Face hub on loopback, which holds the one repository org/repo."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files = {}
        self.commit = "a" * 40
        self.token = None
        """If it is set, the files are gated."""
        self.faults = {}
        """For "listing", "files" or a file's name: an HTTP status, "silent" or "trickle"."""
        self.requests = 0
        self.fetched = []
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests += 1
        name = path.partition("/resolve/")[2].partition("/")[2]
        fault = hub.faults.get("files" if name else "listing") or hub.faults.get(name)
        if fault == "silent":
            hub.closing.wait()
        elif fault == "trickle":
            while not hub.closing.wait(0.02):
                self.wfile.write(b"H")
        elif fault:
            self.reply(fault)
        elif path == "/api/models/org/repo":
            siblings = [{"rfilename": file} for file in hub.files]
            info = {"id": "org/repo", "sha": hub.commit, "siblings": siblings}
            self.reply(200, json.dumps(info).encode())
        elif name not in hub.files:
            self.reply(401, X_Error_Code="RepoNotFound")
        elif hub.token and self.headers["Authorization"] != f"Bearer {hub.token}":
            self.reply(401, X_Error_Code="GatedRepo")
        else:
            hub.fetched += [name] * (self.command == "GET")
            etag = hashlib.sha1(name.encode() + hub.files[name]).hexdigest()
            self.reply(200, hub.files[name], ETag=f'"{etag}"', X_Repo_Commit=hub.commit)

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(key.replace("_", "-"), value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
