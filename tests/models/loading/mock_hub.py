"""A model hub on loopback, which answers the hub's own client as the real one does."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

ROUTES = re.compile(
    r"/api/models/(?P<name>[^/]+/[^/]+)(?:/(?P<api>revision|tree)/(?P<revision>[^/?]+))?(\?.*)?"
    r"|/(?P<owner>[^/]+/[^/]+)/resolve/(?P<commit>[^/]+)/(?P<file>.+)"
)


def sha1(content):
    return hashlib.sha1(content).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}  # by model, then by branch or commit
        self.folders = {}  # by commit
        self.gated = set()
        self.downloads = []

    def publish(self, name, folder, branch="main"):
        commit = sha1(f"{name} {folder}".encode())
        self.commits.setdefault(name, {}).update({branch: commit, commit: commit})
        self.folders[commit] = Path(folder)
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, route = self.server, ROUTES.fullmatch(self.path)
        name = route and (route["name"] or route["owner"])
        if name not in hub.commits:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if not (commit := hub.commits[name].get(route["revision"] or route["commit"] or "main")):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = {file.name: file.read_bytes() for file in hub.folders[commit].iterdir()}
        if route["api"] == "tree":
            tree = [
                {"type": "file", "path": path, "size": len(content), "oid": sha1(content)}
                for path, content in files.items()
            ]
            return self.reply(200, {}, json.dumps(tree).encode())
        if route["name"]:
            siblings = [{"rfilename": path} for path in files]
            info = {"id": name, "sha": commit, "siblings": siblings}
            return self.reply(200, {}, json.dumps(info).encode())
        if name in hub.gated:  # anyone may list a gated model's files, but not read them
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        content = files[route["file"]]
        hub.downloads.append(f"{name}/{route['file']}")
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{sha1(content)}"'}, content)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        """The tests' output is no place for an access log."""


@contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
