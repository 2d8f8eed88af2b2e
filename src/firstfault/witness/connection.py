"""The hub's connection to one witness: its messages, and the pipe that its faulthandler writes to."""

from __future__ import annotations

import os
import selectors
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec import Struct

from firstfault import log
from firstfault.events.base import Event
from firstfault.events.failure import Raised
from firstfault.events.logged import Setting
from firstfault.events.readings import ANY_READING
from firstfault.events.roles import Connecting, Dismissed, TrainingThread
from firstfault.events.training import Steps
from firstfault.events.witnessed import Answer, BadIndex, Hello, Joined, Leaving, NonFinite, ProcessGroupDestroyed
from firstfault.host import processes
from firstfault.process.handle import ProcessHandle
from firstfault.witness.faulthandler_dump import read_crash, read_threads

_MESSAGE_LIMIT = 256 << 10
_DUMP_LIMIT = 1 << 20
_MESSAGES_A_TURN = 512  # more than a socket holds, yet an endless writer cannot starve the others
_GLANCES = 8  # a thread that waits for the GIL wakes every few milliseconds
_STARVED = 0.5  # seconds without a reply


class _Control(Struct, tag_field="type"):
    """A message for the hub itself."""


class _Dumps(_Control, tag="dumps"):
    """Comes with the pipe, and again whenever the signal changes."""

    signal: int = 0  # makes faulthandler write all stacks; 0 if none may be sent
    main: int = 0  # the main thread, as faulthandler numbers it


class _Listening(_Control, tag="listening"):
    """Whether the witness has a thread to answer questions. A helper process has none."""

    on: bool


class _Reply(_Control, tag="reply"):
    number: int
    answer: Answer


class _Trouble(_Control, tag="trouble"):
    text: str
    quiet: bool = False  # for our own log alone


class _Counter(_Control, tag="counter"):
    """Comes with a file whose offset is the count of steps, which can still be read once the process is dead."""


_Message = (
    Raised
    | Hello
    | Joined
    | Leaving
    | ProcessGroupDestroyed
    | Setting
    | BadIndex
    | NonFinite
    | TrainingThread
    | Dismissed
    | Connecting
    | _Dumps
    | _Listening
    | _Reply
    | _Trouble
    | _Counter
)
_DECODER: msgspec.json.Decoder[_Message] = msgspec.json.Decoder(_Message | ANY_READING)


def admitted_pid(connection: socket.socket) -> int | None:
    """The peer's pid as we see it, if it runs as our user or descends from us."""
    pid: int
    pid, uid, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return pid if pid and (uid == os.geteuid() or processes.descends_from(pid, os.getpid())) else None


def _waiting_witness(pid: int, number: int) -> int | None:
    """The sleeping thread that blocks this signal's neighbours but not it. Uncaught, the signal would kill."""
    if not 2 <= number < 64 or not processes.catches(pid, number):
        return None
    for thread in (int(task.name) for task in Path(f"/proc/{pid}/task").glob("*")):
        for _ in range(_GLANCES):
            if processes.status_mask(thread, "SigBlk") >> (number - 2) & 0b111 != 0b101:
                break
            if processes.state(thread) == "S":
                return thread
            time.sleep(0.005)
    return None


def _decoded(data: bytes) -> _Message | None:
    try:
        return _DECODER.decode(data)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        log.swallowed(error)
        return None


class WitnessConnection:
    def __init__(
        self,
        pid: int,
        connection: socket.socket,
        selector: selectors.BaseSelector,
        *,
        deliver: Callable[[Event], None],
        answered: Callable[[int | None, Answer], None],
        complain: Callable[[str], None],
        gone: Callable[[], None],
    ) -> None:
        self._pid = pid
        self._connection = connection
        self._selector = selector
        self._deliver = deliver
        self._answered = answered
        self._complain = complain
        self._gone = gone
        self.listening = False
        self._closed = False
        self._pipe: int | None = None
        self._counter: int | None = None
        self._steps: Steps | None = None
        self._asked: float | None = None  # the first time since its last reply
        self._dumps = _Dumps()
        self._dump = bytearray()
        self._dump_began = 0.0  # by the wall clock, as events are
        self._dump_grew = 0.0
        connection.setblocking(False)
        selector.register(connection, selectors.EVENT_READ, self.read)

    @property
    def dump_pending(self) -> bool:
        return bool(self._dump)

    def dump_silence(self) -> float:
        return time.monotonic() - self._dump_grew

    def read(self) -> None:
        """Deliver whatever has arrived, and close if the process has gone."""
        if self._closed:
            return
        connected = self._read_messages()
        self._read_dump()
        if not connected:
            self.finish_dump()
            self.read_counter()
            self._gone()
            self.close()

    def ask(self, number: int, entries: bool) -> None:
        self._asked = self._asked or time.monotonic()
        with log.suppress(OSError):  # it has ended, or has not read the earlier questions
            self._connection.send(b"%d %d" % (number, entries), socket.MSG_NOSIGNAL)

    def signal_for_stacks(self) -> bool:
        """Have faulthandler write the stacks, which needs no GIL.

        The signal goes to the witness's own thread, so that no call of the script's is interrupted. It is
        sent only to one that has long been waiting for the GIL, as stacks that change are not safe to read.
        """
        if self._asked is None or time.monotonic() - self._asked < _STARVED:
            return False
        thread = _waiting_witness(self._pid, self._dumps.signal)
        if thread is not None:
            ProcessHandle(self._pid).send_to_thread(thread, self._dumps.signal, "its stacks are wanted")
        return thread is not None

    def finish_dump(self) -> None:
        text = self._dump.decode(errors="replace")
        self._dump.clear()
        if crash := read_crash(text):
            self._report(crash, self._dump_began)
        elif text:
            running = processes.state(self._pid) == "R"
            if threads := read_threads(text, self._dumps.main, running):
                self._answered(None, Answer(threads=threads, starved=True))

    def read_counter(self) -> None:
        """Deliver the steps that have ended since the witness last said."""
        if self._counter is not None:
            with log.suppress(OSError):
                count, known = os.lseek(self._counter, 0, os.SEEK_CUR), self._steps
                if known is None:
                    self._report(Steps(count=count), time.time())
                elif count > known.count:
                    self._report(known.advanced_to(count), time.time())

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._close_pipe()
            self._take_counter(None)
            self._selector.unregister(self._connection)
            self._connection.close()

    def _read_messages(self) -> bool:
        for _ in range(_MESSAGES_A_TURN):
            try:
                data, descriptors, _, _ = socket.recv_fds(self._connection, _MESSAGE_LIMIT, 1)
            except BlockingIOError:
                break
            except ConnectionResetError:  # it died with a question unread; what it wrote before is still queued
                continue
            message = _decoded(data) if data else None
            for descriptor in descriptors:
                (self._take_counter if isinstance(message, _Counter) else self._take_pipe)(descriptor)
            if not data:
                return False
            if message is not None:
                self._handle(message)
        return True

    def _handle(self, message: _Message) -> None:
        if isinstance(message, _Dumps):
            self._dumps = message
        elif isinstance(message, _Listening):
            self.listening = message.on
        elif isinstance(message, _Reply):
            self._asked = None
            self._answered(message.number, message.answer)
        elif isinstance(message, _Trouble):
            if message.quiet:
                log.debug("witness %d: %s", self._pid, message.text)
            else:
                self._complain(message.text)
        elif isinstance(message, Event):
            self._report(message, message.time or time.time())

    def _report(self, event: Event, when: float) -> None:
        if isinstance(event, Steps):
            self._steps = event
        self._deliver(msgspec.structs.replace(event, pid=self._pid, time=when, source="witness"))

    def _take_counter(self, descriptor: int | None) -> None:
        if self._counter is not None:
            os.close(self._counter)
        if descriptor is not None:
            os.set_inheritable(descriptor, False)
        self._counter = descriptor

    def _take_pipe(self, descriptor: int) -> None:
        self._close_pipe()
        try:
            os.set_inheritable(descriptor, False)
            os.set_blocking(descriptor, False)
            self._selector.register(descriptor, selectors.EVENT_READ, self.read)
        except OSError:  # not a pipe
            os.close(descriptor)
        else:
            self._pipe = descriptor

    def _read_dump(self) -> None:
        if self._pipe is None:
            return
        try:
            data = os.read(self._pipe, _DUMP_LIMIT)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._close_pipe()
        elif len(self._dump) < _DUMP_LIMIT:
            if not self._dump:
                self._dump_began = time.time()
            self._dump += data
            self._dump_grew = time.monotonic()

    def _close_pipe(self) -> None:
        if self._pipe is not None:
            self._selector.unregister(self._pipe)
            os.close(self._pipe)
            self._pipe = None
