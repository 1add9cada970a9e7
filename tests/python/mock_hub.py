"""As much of the Hugging Face hub's protocol as its client needs, on loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class MockHub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.revisions = {}
        #: The files that were sent whole, and how many bytes were sent in ranges.
        self.sent = []
        self.sent_in_ranges = 0
        self.sends_ranges = True
        #: A request whose path ends so is answered with this status, once.
        self.failures = {}
        #: By a file's name, what is sent in its place, once.
        self.damaged = {}
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, repo, folder, branch="main", inside=""):
        files = {
            inside + str(file.relative_to(folder)): file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file()
        }
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.revisions[repo, branch] = self.revisions[repo, commit] = commit, files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        for ending in [ending for ending in hub.failures if path.endswith(ending)]:
            return self.answer(hub.failures.pop(ending), Retry_After=1)
        found = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?()", path)
        found = found or re.fullmatch(r"/(\w+/\w+)/resolve/(\w+)/(.+)", path)
        repo, revision, name = found.groups("main") if found else (None,) * 3
        if (repo, revision) not in hub.revisions:
            known = (repo, "main") in hub.revisions
            return self.answer(404, X_Error_Code="RevisionNotFound" if known else "RepoNotFound")
        commit, files = hub.revisions[repo, revision]
        if not name:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            info = {"id": repo, "sha": commit, "siblings": siblings}
            return self.answer(200, json.dumps(info).encode())
        if name not in files:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        data, tag = files[name], hashlib.sha256(files[name]).hexdigest()
        if ends := hub.sends_ranges and re.findall(r"\d+", self.headers.get("Range", "")):
            piece = data[int(ends[0]) : int(ends[1]) + 1 if ends[1:] else None]
            hub.sent_in_ranges += len(piece)
            return self.answer(206, piece)
        if self.command == "GET":
            hub.sent.append(name)
            data = hub.damaged.pop(name, data)
        ranges = "bytes" if hub.sends_ranges else "none"
        return self.answer(200, data, ETag=f'"{tag}"', X_Repo_Commit=commit, Accept_Ranges=ranges)

    def do_HEAD(self):
        self.do_GET()
