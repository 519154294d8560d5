"""A stand-in for dcgm-exporter: a real HTTP server on loopback."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def run_exporter(metrics):
    """Serves the lines that `metrics()` returns at each scrape. Yields the port."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = "".join(f"{line}\n" for line in metrics()).encode()
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.send_header("Content-Length", str(len(body)))
            with suppress(ConnectionError):  # the scraper has been killed
                self.end_headers()
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()
