"""Paddle's `--master` over HTTP: its own verbs for the nodes' cards, and three more that make it a store of ours."""

from __future__ import annotations

import http.client
import socket
import socketserver
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler
from typing import TypeVar
from urllib.parse import quote, unquote

import msgspec

from firstfault import log
from firstfault.cluster.stores import TIMEOUT
from firstfault.host import addresses

T = TypeVar("T")

_GET, _PUT, _INCREMENT = "/firstfault/get", "/firstfault/put/", "/firstfault/increment/"
_LONGEST_CARD = 64 << 10
_LONGEST_VALUE = 8 << 20
_LONGEST_ANSWER = 512 << 20  # and as much is kept in all
_MOST_KEYS = 1 << 18
_CARD_LASTS = 30.0  # seconds


def request(host: str, port: int, method: str, path: str, body: bytes | None, answer: type[T], expected: str) -> T:
    """An answer with no content, as for a missing key, counts as `{}`. Raises OSError. No proxy is used."""
    connection = http.client.HTTPConnection(host, port, timeout=TIMEOUT)
    try:
        connection.request(method, quote(path), body)
        response = connection.getresponse()
        if response.status not in (200, 404):
            raise ConnectionError(f"it answered HTTP {response.status}")
        content = response.read(_LONGEST_ANSWER) if response.status == 200 else b""
        return msgspec.json.decode(content or b"{}", type=answer)
    except (http.client.HTTPException, UnicodeError, msgspec.DecodeError):
        raise ConnectionError(f"what listens there is not {expected}") from None
    finally:
        connection.close()


class MasterStore:
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self.place = addresses.endpoint(host, port)

    def get(self, keys: Sequence[str]) -> list[str | None]:
        return self._post(_GET, msgspec.json.encode(keys), list[str | None])

    def put(self, key: str, value: str) -> None:
        self._post(_PUT + key, value.encode(), dict)

    def increment(self, key: str) -> int:
        return self._post(_INCREMENT + key, b"", int)

    def post_card(self, path: str, card: bytes) -> None:
        self._post(path, card, dict)

    def cards(self, prefix: str) -> dict[str, str]:
        return request(self._host, self._port, "GET", prefix, None, dict[str, str], "a Paddle master")

    def _post(self, path: str, body: bytes, answer: type[T]) -> T:
        return request(self._host, self._port, "POST", path, body, answer, "a firstfault launcher")


class Master:
    """The server. A node posts its card again at each poll, so one that stops doing so has gone, and is forgotten."""

    def __init__(self) -> None:
        self._cards: dict[str, tuple[str, float]] = {}
        self._values: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._size = 0
        self._lock = threading.Lock()
        self._servers: dict[int, _Server] = {}

    def listen(self, listener: socket.socket) -> int:
        """Returns the port."""
        port: int = listener.getsockname()[1]
        server = self._servers[port] = _Server(listener, self)
        threading.Thread(target=server.serve_forever, args=(0.5,), name="master", daemon=True).start()
        return port

    def stop_listening(self, port: int) -> None:
        server = self._servers.pop(port)
        server.shutdown()
        server.server_close()

    def close(self) -> None:
        for port in list(self._servers):
            self.stop_listening(port)

    def answer(self, method: str, path: str, body: bytes) -> object:
        """None for 404."""
        with self._lock:
            if method == "GET":
                return (self._fresh_cards(path) | ({"/healthy": "ok"} if "/healthy".startswith(path) else {})) or None
            if method == "DELETE":
                self._cards.pop(path, None)
            elif path == _GET:
                return [self._values.get(key) for key in msgspec.json.decode(body, type=list[str])]
            else:
                return self._write(path, body.decode())
            return {}

    def _write(self, path: str, value: str) -> object:
        if len(self._values) + len(self._counts) + len(self._cards) > _MOST_KEYS or self._size > _LONGEST_ANSWER:
            raise ValueError("the master is full")
        if path.startswith(_INCREMENT):
            self._counts[path] += 1
            return self._counts[path]
        if path.startswith(_PUT):
            key = path.removeprefix(_PUT)
            self._size += len(value) - len(self._values.get(key, ""))
            self._values[key] = value
        elif len(value) <= _LONGEST_CARD:
            self._size += len(value) - len(self._cards.get(path, ("",))[0])
            self._cards[path] = value, time.monotonic()
        return {}

    def _fresh_cards(self, prefix: str) -> dict[str, str]:
        since = time.monotonic() - _CARD_LASTS
        return {path: card for path, (card, at) in self._cards.items() if path.startswith(prefix) and at > since}


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, master: Master) -> None:
        super().__init__(("", 0), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.master = listener, master

    def handle_error(self, request: object, client_address: object) -> None:
        """A stray connection is not worth a word."""
        if error := sys.exc_info()[1]:
            log.swallowed(error)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = TIMEOUT

    def do_GET(self) -> None:
        if not 0 <= (length := int(self.headers.get("Content-Length") or 0)) <= _LONGEST_VALUE:
            self.send_error(413)
            return
        answer = self.server.master.answer(self.command, unquote(self.path), self.rfile.read(length))
        body = b"" if answer is None else msgspec.json.encode(answer)
        self.send_response(404 if answer is None else 200)
        self.send_header("Content-Type", "application/json; charset=utf8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, format: str, *args: object) -> None:
        """The job's log is not the place for ours."""
