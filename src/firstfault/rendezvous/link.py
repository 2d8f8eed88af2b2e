"""The connections between launchers, served by one thread, so that heartbeats go on whatever the others are doing.

A firewall or a NAT can break a connection between two healthy nodes. The port that they gathered at may be rank 0's by
then, so the leader keeps a back door, at which a follower dials again. Each end says how many messages it has heard,
and the other sends the rest again, so the link's users see only a pause.
"""

from __future__ import annotations

import contextlib
import errno
import hmac
import os
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue

from firstfault.launchers import ports
from firstfault.rendezvous import messages
from firstfault.rendezvous.messages import PROTOCOL, Greeting, Message, Ping, Pong, Resume, WayBack
from firstfault.rendezvous.peer import Peer
from firstfault.rendezvous.wire import End, Ended

_LONGEST_MESSAGE = 32 << 20
_LONGEST_INTRODUCTION = 64 << 10
_INTRODUCTION_TIMEOUT = 20.0
_REDIAL_TIMEOUT = 5.0
_MOST_UNSENT = 64 << 20
_TICK = 0.25


class Link:
    """Safe to call from any thread. What arrives is put in `mail`, and None when a peer has no way back."""

    def __init__(self, beat: float) -> None:
        self.mail: SimpleQueue[tuple[Peer, Message | None]] = SimpleQueue()
        self.wake: Callable[[], None] = lambda: None  # called after each delivery
        self.beat = beat
        self._peers: list[Peer] = []
        self._listener: socket.socket | None = None
        self._back_door: socket.socket | None = None
        self._redials: dict[Peer, Peer] = {}  # each new connection that we have dialled, and whom it is for
        self._orders: deque[Callable[[], None]] = deque()
        self._closing_at: float | None = None
        self._selector = selectors.DefaultSelector()
        self._bell, self._ringer = socket.socketpair()
        self._ringer.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ, lambda _: self._bell.recv(4096))
        self._thread = threading.Thread(target=self._serve, name="link", daemon=True)
        self._thread.start()

    def listen(self, listener: socket.socket) -> None:
        self._order(partial(self._listen, listener))

    def stop_listening(self) -> None:
        """The port is free when this returns; the connections made through it stay."""
        done = threading.Event()
        self._order(self._stop_listening)
        self._order(done.set)
        done.wait(10)

    def open_back_door(self, peers: Iterable[Peer]) -> None:
        """Once, for peers that dialled us."""
        self._order(partial(self._open_back_door, list(peers)))

    def dial(self, host: str, port: int, timeout: float) -> Peer:
        connection = socket.create_connection((host, port), timeout)
        if connection.getsockname() == connection.getpeername():  # TCP lets a socket on a closed port reach itself
            connection.close()
            raise ConnectionRefusedError(os.strerror(errno.ECONNREFUSED))
        peer = Peer(connection, connection.getpeername()[0], self.beat, dialled=True)
        self._order(partial(self._add, peer))
        return peer

    def send(self, peers: Iterable[Peer], message: Message) -> None:
        self._order(partial(self._post, list(peers), messages.encode(message)))

    def drop(self, peer: Peer) -> None:
        self._order(partial(self._drop, peer))

    def close(self, timeout: float = 5.0) -> None:
        """What was sent gets this long to arrive."""
        self._order(partial(self._begin_closing, timeout))
        self._thread.join(timeout + 1)

    def _order(self, action: Callable[[], None]) -> None:
        self._orders.append(action)
        with contextlib.suppress(OSError):
            self._ringer.send(b"\0")

    # All that follows runs on the link's thread.

    def _serve(self) -> None:
        ticked = time.monotonic()
        while self._closing_at is None or (time.monotonic() < self._closing_at and self._owes()):
            for key, ready in self._selector.select(_TICK):
                key.data(ready)
            while self._orders:
                self._orders.popleft()()
            if (now := time.monotonic()) - ticked >= _TICK:
                self._tick(min(now - ticked, 4 * _TICK))
                ticked = now
        for peer in self._peers:
            if peer.wire.unsent or peer.returning:
                self._drop(peer)
            peer.wire.connection.close()
        for resource in (self._back_door, self._selector, self._bell, self._ringer):
            if resource:
                resource.close()

    def _owes(self) -> bool:
        return any(peer.trusted and not peer.gone and not peer.quiet for peer in self._peers)

    def _begin_closing(self, timeout: float) -> None:
        self._closing_at = time.monotonic() + timeout
        self._stop_listening()
        for peer in self._peers:
            self._write(peer)

    def _tick(self, seconds: float) -> None:
        self._peers = [peer for peer in self._peers if peer.trusted or not peer.ended]
        self._redials = {new: old for new, old in self._redials.items() if not new.ended}
        for peer in list(self._peers):
            peer.silence += seconds
            peer.age += seconds
            if not peer.trusted:
                if peer.age > (_REDIAL_TIMEOUT if peer in self._redials else _INTRODUCTION_TIMEOUT):
                    self._drop(peer)
            elif peer.age - peer.tried_at >= self.beat and (peer.dialled or peer.silence > 1.5 * self.beat):
                self._ping(peer)
                if peer.dialled and (peer.ended or peer.unreachable):
                    self._redial(peer)

    def _ping(self, peer: Peer) -> None:
        peer.tried_at = peer.age
        if self._closing_at is None:
            self._write(peer, messages.encode(Ping(time.monotonic(), peer.heard)))

    # Making connections.

    def _listen(self, listener: socket.socket) -> None:
        self._listener = listener
        self._accept_at(listener)

    def _stop_listening(self) -> None:
        if self._listener:
            self._selector.unregister(self._listener)
            self._listener.close()
            self._listener = None

    def _open_back_door(self, peers: list[Peer]) -> None:
        with contextlib.suppress(OSError):  # the job can do without
            self._back_door = ports.listen()
            self._accept_at(self._back_door)
            for peer in peers:
                if not peer.ended:
                    peer.way_back = WayBack(self._back_door.getsockname()[1], os.urandom(16).hex())
                    self._post([peer], messages.encode(peer.way_back))

    def _accept_at(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, lambda _: self._accept(listener))

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, origin = listener.accept()
            peer = Peer(connection, origin[0], self.beat, dialled=False)
        except OSError:
            # Gone already, or we are out of descriptors, in which case the oldest stranger makes room.
            if stranger := next((other for other in self._peers if not other.trusted and not other.ended), None):
                self._drop(stranger)
            time.sleep(0.01)
            return
        peer.returning = listener is self._back_door
        self._add(peer)
        self._write(peer, messages.encode(Greeting(PROTOCOL)))

    def _add(self, peer: Peer) -> None:
        self._peers.append(peer)
        self._selector.register(peer.wire.connection, selectors.EVENT_READ, partial(self._ready, peer))

    def _redial(self, old: Peer) -> None:
        if not old.way_back or old in self._redials.values():
            return
        with contextlib.suppress(OSError):
            connection = socket.socket(old.wire.connection.family)
            connection.setblocking(False)
            if connection.connect_ex((old.host, old.way_back.port)) not in (0, errno.EINPROGRESS):
                connection.close()
                return
            new = Peer(connection, old.host, self.beat, dialled=True)
            new.returning = True
            self._redials[new] = old
            self._add(new)

    def _hear_returning(self, new: Peer, message: Message | None) -> Peer:
        """The peer that the connection belongs to from now on."""
        meant = self._redials.get(new)
        if isinstance(message, Greeting) and meant and meant.way_back:
            self._end(meant, "reset")  # first, so that our count stays true
            self._write(new, messages.encode(Resume(meant.way_back.key, meant.heard)))
        elif isinstance(message, Resume) and (old := self._holder_of(message.key)):
            self._resume(old, new, message)
            return old
        else:
            self._drop(new)
        return new

    def _holder_of(self, key: str) -> Peer | None:
        keys = ((peer, peer.way_back.key) for peer in self._peers if peer.way_back)
        return next((peer for peer, own in keys if hmac.compare_digest(own.encode(), key.encode())), None)

    def _resume(self, old: Peer, new: Peer, asked: Resume) -> None:
        self._end(old, "reset")
        self._peers.remove(new)
        self._redials.pop(new, None)
        old.wire, old.silence = new.wire, 0.0
        self._selector.modify(old.wire.connection, selectors.EVENT_READ, partial(self._ready, old))
        old.backlog.confirm(asked.heard)
        answer = () if old.dialled else (messages.encode(Resume(asked.key, old.heard)),)
        self._write(old, *answer, *old.backlog.messages)

    # Using them.

    def _ready(self, peer: Peer, ready: int) -> None:
        if ready & selectors.EVENT_WRITE:
            self._write(peer)
        if ready & selectors.EVENT_READ and not peer.ended:
            self._read(peer)

    def _read(self, peer: Peer) -> None:
        try:
            lines = peer.wire.read()
        except Ended as end:
            self._end(peer, end.how)
            return
        if lines is None:
            return
        peer.silence = 0.0
        for line in lines:
            if peer.ended:
                return
            if peer.returning:
                peer = self._hear_returning(peer, messages.decode(line))
            else:
                self._hear(peer, messages.decode(line))
        if len(peer.wire.unread) > (_LONGEST_MESSAGE if peer.trusted else _LONGEST_INTRODUCTION):
            self._drop(peer)

    def _hear(self, peer: Peer, message: Message | None) -> None:
        peer.heard += not isinstance(message, Greeting | Ping | Pong)
        match message:
            case Ping(mark, heard):
                peer.backlog.confirm(heard)
                if self._closing_at is None:
                    self._write(peer, messages.encode(Pong(mark, time.time(), peer.heard)))
            case Pong(mark, their_time, heard):
                peer.backlog.confirm(heard)
                trip = time.monotonic() - mark
                peer.clock_readings.append((trip, time.time() - their_time - trip / 2))
            case WayBack() if peer.dialled:
                peer.way_back = message
            case None:
                if not peer.trusted:  # from a launcher of a later version, it is only something that we do not know
                    self._drop(peer)
            case _:
                if isinstance(message, Greeting) and peer.dialled:
                    self._ping(peer)
                self._deliver(peer, message)

    def _deliver(self, peer: Peer, message: Message | None) -> None:
        self.mail.put((peer, message))
        self.wake()

    def _post(self, peers: Iterable[Peer], data: bytes) -> None:
        """A message that is counted, and kept until it is confirmed."""
        for peer in peers:
            if self._closing_at is None and (peer.way_back or not peer.ended):
                peer.backlog.add(data)
                self._write(peer, data)
                if peer.backlog.size > (_MOST_UNSENT if peer.trusted else _LONGEST_INTRODUCTION):
                    self._drop(peer)

    def _write(self, peer: Peer, *lines: bytes) -> None:
        wire = peer.wire
        if wire.ended:
            return
        wire.unsent.extend(map(memoryview, lines))
        wire.flush(last=self._closing_at is not None and not peer.returning)
        wanted = selectors.EVENT_READ | (selectors.EVENT_WRITE if wire.unsent else 0)
        if (key := self._selector.get_key(wire.connection)).events != wanted:
            self._selector.modify(wire.connection, wanted, key.data)
        if not peer.trusted and sum(map(len, wire.unsent)) > _LONGEST_INTRODUCTION:
            self._drop(peer)

    def _drop(self, peer: Peer) -> None:
        """For good."""
        peer.way_back = None
        self._end(peer, "reset")

    def _end(self, peer: Peer, how: End) -> None:
        if peer.ended:
            return
        if how == "closed":
            peer.way_back = None
        self._selector.unregister(peer.wire.connection)
        peer.wire.end(how)
        peer.tried_at = float("-inf")  # a follower dials again at the next tick
        if not (peer.way_back or peer.returning):
            self._deliver(peer, None)
