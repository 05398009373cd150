"""The parts that every stand-in server shares: HTTP on loopback, and really running a job."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes

    @property
    def path(self):
        return urlsplit(self.target).path

    @property
    def query(self):
        return parse_qs(urlsplit(self.target).query, keep_blank_values=True)

    def param(self, name, default=None):
        return self.query.get(name, [default])[0]

    def json(self):
        return json.loads(self.body)


@dataclass
class Reply:
    """`body` is sent as it is if bytes or text, and as JSON otherwise."""

    body: object = b""
    status: int = 200
    headers: dict = field(default_factory=dict)


def once_free(bind):
    """Take a port that has just been closed. A process that another thread is starting may hold it a little longer."""
    for _ in range(3000):
        with contextlib.suppress(OSError):
            return bind()
        time.sleep(0.02)
    return bind()


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port, handler, tls):
        """Take the port. Connections are refused until `server_activate`."""
        super().__init__(("127.0.0.1", port), handler, bind_and_activate=False)
        self._connections = set()
        self._closing = threading.Condition()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        try:
            self.server_bind()
        except OSError:
            self.server_close()
            raise

    def process_request(self, request, client_address):
        with self._closing:
            self._connections.add(request)
        super().process_request(request, client_address)

    def shutdown_request(self, request):
        with self._closing:
            super().shutdown_request(request)
            self._connections.discard(request)
            self._closing.notify_all()

    def cut(self):
        """Cut every connection, and wait for the requests that were being handled."""
        with self._closing:
            for connection in self._connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            self._closing.wait_for(lambda: not self._connections)

    def handle_error(self, request, client_address):
        """Clients that hang up are expected."""


class LoopbackServer:
    """Subclasses define `handle(request)`, which returns a `Reply`, or None to hang up. Use it in `with`."""

    def __init__(self, port=0, tls=None):
        self.requests = []
        self.lock = threading.RLock()
        owner = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                length = int(self.headers.get("content-length", 0))
                body = self.rfile.read(length)
                if len(body) < length:
                    raise ConnectionError("the request was cut off")
                request = Request(self.command, self.path, self.headers, body)
                owner.requests.append(request)
                try:
                    reply = owner.handle(request)
                except Exception as error:
                    reply = Reply(f"the stand-in failed: {error!r}", 400)
                if reply is None:
                    self.close_connection = True
                    self.connection.shutdown(socket.SHUT_RDWR)
                    return
                data, kind = reply.body, "text/plain"
                if not isinstance(data, bytes | str):
                    data, kind = json.dumps(data), "application/json"
                data = data.encode() if isinstance(data, str) else data
                self.send_response(reply.status)
                for name, value in {"Content-Type": kind, **reply.headers, "Content-Length": len(data)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else data)

            do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = do_CONNECT = serve

            def log_message(self, *_):
                pass

        self._bind = lambda port: _Server(port, Handler, tls)
        self._server = self._bind(port)
        self._server.server_activate()
        self.port = self._server.server_address[1]
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.port}"

    def __enter__(self):
        self._listen()
        return self

    def __exit__(self, *_):
        self._close()

    def _listen(self):
        self._server.server_activate()
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _close(self):
        self._server.shutdown()
        self._server.server_close()

    @contextlib.contextmanager
    def down(self):
        """Cut every connection, and refuse new ones for a while. No earlier request is still being handled then."""
        self._close()
        old, self._server = self._server, once_free(lambda: self._bind(self.port))
        try:
            old.cut()
            yield
        finally:
            self._listen()


class JobProcess:
    """A stand-in's job: a real process group, with a clean environment and its output in a file."""

    def __init__(self, argv, env=None, cwd=None):
        self._folder = tempfile.TemporaryDirectory(prefix="standin-", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)
        self.started_at = time.time()
        self.killed = False
        with (self.folder / ".output").open("wb") as output:
            self._process = subprocess.Popen(
                argv,
                env={"PATH": os.defpath + ":/usr/local/bin", "HOME": str(self.folder), **(env or {})},
                cwd=cwd or self.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    @property
    def exit_code(self):
        """None while it runs; 128 + N after signal N."""
        code = self._process.poll()
        return 128 - code if code and code < 0 else code

    @property
    def output(self):
        return (self.folder / ".output").read_bytes()

    def wait(self):
        self._process.wait()
        return self.exit_code

    def kill(self):
        if self._process.poll() is None:
            self.killed = True
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self):
        self.kill()
        self._folder.cleanup()
