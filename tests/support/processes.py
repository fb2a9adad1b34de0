"""Servers and child processes, all on loopback."""

import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil


@contextmanager
def data_host(content, status=200, stall=False, cut=None):
    """Serve one file, or several by name, on loopback. Yields an address and the requests."""
    requests, finished = [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if stall:
                finished.wait()
            body = content[self.path.rpartition("/")[2]] if isinstance(content, dict) else content
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:cut])

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/femnist.parquet", requests
        finally:
            finished.set()
            server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def stop_tree(daemon):
    if daemon.poll() is None:
        for process in (*psutil.Process(daemon.pid).children(recursive=True), daemon):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    daemon.wait()
