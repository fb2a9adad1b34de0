"""Servers and child processes, all on loopback."""

import random
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil


@contextmanager
def http_host(answer, path=""):
    """`answer(path, earlier requests)` gives a status, headers and a body.

    Yields an address and the times of the requests.
    """
    times = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            times.append(time.monotonic())
            status, headers, body = answer(self.path, len(times) - 1)
            self.send_response(status)
            for header in ({"Content-Length": len(body)} | headers).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/{path}", times
        finally:
            server.shutdown()


@contextmanager
def data_host(content, status=200, stall=False, cut=None):
    """Serve one file, or several by name."""
    finished = threading.Event()

    def answer(path, _):
        if stall:
            finished.wait()
        body = content[path.rpartition("/")[2]] if isinstance(content, dict) else content
        return status, {"Content-Length": len(body)}, body[:cut]

    with http_host(answer, "femnist.parquet") as address_and_times:
        try:
            yield address_and_times
        finally:
            finished.set()


def free_port():
    """Return one below those that the system hands out, lest another process get it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_768)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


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
