"""A web server on loopback that serves ranges, and goes wrong on request."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    """`server.files` maps paths, with or without their query, to bytes.

    `server.fault(handler, body)` may answer a request in our place, and then returns True.
    """

    def do_GET(self):
        server = self.server
        server.requests.append((self.command, self.path, self.headers["Range"]))
        content = server.files.get(self.path, server.files.get(self.path.partition("?")[0]))
        if content is None:
            self.answer(404)
            return
        self.status, self.extra, body = 200, {"ETag": server.etag}, content
        if server.serves_ranges and (asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"] or "")):
            start, stop = int(asked[1]), min(int(asked[2] or len(content)) + 1, len(content))
            self.status, body = 206 if start < len(content) else 416, content[start:stop]
            self.extra["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
        if not server.fault(self, body):
            self.answer(self.status, body, self.extra)

    do_HEAD = do_GET

    def answer(self, status, body=b"", headers=None, *, length="true"):
        """`length` is the Content-Length to claim, or None to send none."""
        self.send_response(status)
        claimed = {"Content-Length": len(body) if length == "true" else length}
        for name, value in (claimed | (headers or {})).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *arguments):
        pass


@contextmanager
def web_server(files, fault=lambda handler, body: False, *, serves_ranges=True, handler=Handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.files, server.fault, server.serves_ranges = files, fault, serves_ranges
        server.url, server.requests, server.etag = f"http://127.0.0.1:{server.server_port}", [], '"1"'
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
