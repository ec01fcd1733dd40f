"""As much of the Hub's HTTP interface as an upload needs, on loopback. Commits land in a folder."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextlib.contextmanager
def serving(folder):
    """Yields its address, and the list of commit messages."""
    messages = []

    def commit(body):
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "header":
                messages.append(line["value"]["summary"])
            elif line["key"] == "file":
                path = folder / line["value"]["path"]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(base64.b64decode(line["value"]["content"]))
        return {"commitUrl": f"{address}/me/run/commit/{'0' * 40}", "commitOid": "0" * 40}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if "/commit/" in self.path:
                answer = commit(body)
            elif "/preupload/" in self.path:
                files = json.loads(body)["files"]
                answer = {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            else:
                answer = {"url": f"{address}/me/run"}
            self.reply(answer)

        def reply(self, answer):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        def do_GET(self):
            if self.path.endswith("expand=xetEnabled"):  # huggingface_hub 0.34 asks before each commit
                self.reply({"id": "me/run"})
            else:
                self.send_error(404)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield address, messages
        finally:
            server.shutdown()
