"""Paddle's `--master` over HTTP: a small store of keys, in which each node posts itself and reads the others."""

from __future__ import annotations

import http.client
import socket
import socketserver
import threading
import time
from http.server import BaseHTTPRequestHandler
from urllib.parse import quote

import msgspec

_LONGEST_VALUE = 64 << 10
_LONGEST_ANSWER = 32 << 20
_MOST_KEYS = 1 << 14
_TIMEOUT = 5.0


def request(host: str, port: int, method: str, path: str, body: bytes | None = None) -> bytes | None:
    """The answer, or None for 404. Raises OSError. No proxy is used."""
    connection = http.client.HTTPConnection(host, port, timeout=_TIMEOUT)
    try:
        connection.request(method, quote(path), body)
        response = connection.getresponse()
        if response.status not in (200, 404):
            raise ConnectionError(f"it answered HTTP {response.status}")
        return response.read(_LONGEST_ANSWER) if response.status == 200 else None
    except (http.client.HTTPException, UnicodeError):
        raise ConnectionError("what listens there does not speak HTTP") from None
    finally:
        connection.close()


class Master(socketserver.ThreadingTCPServer):
    """A node posts itself again at each poll, so one that stops doing so has gone, and is forgotten."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, memory: float) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self._memory = memory
        self._values: dict[str, tuple[str, float]] = {}
        threading.Thread(target=self.serve_forever, name="master", daemon=True).start()

    def put(self, key: str, value: str) -> None:
        if len(self._values) >= _MOST_KEYS:
            self._values = {key: self._values[key] for key in self._fresh("")}
        if len(self._values) < _MOST_KEYS:
            self._values[key] = value, time.monotonic()

    def delete(self, key: str) -> None:
        self._values.pop(key, None)

    def get(self, prefix: str) -> dict[str, str]:
        return self._fresh(prefix) | ({"/healthy": "ok"} if "/healthy".startswith(prefix) else {})

    def clear(self) -> None:
        self._values = {}

    def handle_error(self, request: object, client_address: object) -> None:
        """A stray connection is not worth a word."""

    def _fresh(self, prefix: str) -> dict[str, str]:
        since = time.monotonic() - self._memory
        return {key: value for key, (value, at) in self._values.copy().items() if key.startswith(prefix) and at > since}


class _Handler(BaseHTTPRequestHandler):
    server: Master
    timeout = _TIMEOUT

    def do_GET(self) -> None:
        found = self.server.get(self.path)
        self._answer(200 if found else 404, msgspec.json.encode(found) if found else b"")

    def do_POST(self) -> None:
        length = int(self.headers.get("Content-Length") or 0)
        if 0 <= length <= _LONGEST_VALUE:
            self.server.put(self.path, self.rfile.read(length).decode())
        self._answer(200 if 0 <= length <= _LONGEST_VALUE else 413)

    do_PUT = do_POST

    def do_DELETE(self) -> None:
        self.server.delete(self.path)
        self._answer(200)

    def log_message(self, format: str, *args: object) -> None:
        """The job's log is not the place for ours."""

    def _answer(self, status: int, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json; charset=utf8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
