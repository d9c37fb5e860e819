"""A web server on loopback that takes its time over a few hundred bytes."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def slow_server(seconds):
    closing = threading.Event()
    pieces = int(seconds * 2)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", str(10 * pieces))
            self.end_headers()
            with suppress(OSError):
                for _ in range(pieces):
                    closing.wait(0.5)
                    self.wfile.write(b"0123456789")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            closing.set()
            server.shutdown()
