"""Two ends of a link in one process, on loopback."""

import ctypes
import random
import socket
import threading
import time

import pytest

from firstfault.rendezvous import messages
from firstfault.rendezvous.link import Link
from firstfault.rendezvous.messages import Resume, Say
from jobs import TIMEOUT, wait_until


class End:
    def __init__(self):
        self.link = Link(beat=1.0)
        self.peer = None

    def say(self, text):
        self.link.send([self.peer], Say(text))

    def hear(self):
        return self.link.mail.get(timeout=TIMEOUT)[1]

    def reset(self):
        """To connect to no address aborts a connection, and both ends get ECONNRESET as from a firewall."""
        ctypes.CDLL(None).connect(self.peer.wire.connection.fileno(), bytes(16), 16)


@pytest.fixture
def ends():
    leader, follower = End(), End()
    listener = socket.create_server(("127.0.0.1", 0))
    leader.link.listen(listener)
    follower.peer = follower.link.dial(*listener.getsockname(), TIMEOUT)
    follower.hear()
    follower.say("hello")
    leader.peer, _ = leader.link.mail.get(timeout=TIMEOUT)
    leader.peer.trusted = follower.peer.trusted = True
    leader.link.open_back_door([leader.peer])
    leader.link.stop_listening()
    wait_until(lambda: follower.peer.way_back, "the way back")
    yield leader, follower
    leader.link.close()
    follower.link.close()


def test_each_message_arrives_once_and_in_order_through_resets(ends):
    chance, said = random.Random(1), []
    for burst in range(6):
        wire = ends[1].peer.wire
        for number in range(20):
            said.append(f"{burst} {number} " + "x" * chance.choice([0, 300_000]))
            for end in ends:
                end.say(said[-1])
            time.sleep(0.001)
            if number == 10:
                ends[burst % 2].reset()
        wait_until(lambda wire=wire: ends[1].peer.wire is not wire, "a new connection")

    for end in ends:
        assert [end.hear().text for _ in said] == said
    wait_until(lambda: not any(end.peer.backlog.size for end in ends), "all to be confirmed")
    assert all(end.link.mail.empty() for end in ends)


@pytest.mark.parametrize("closer", [0, 1])
def test_last_words_outlive_a_reset(ends, closer):
    ends[closer].reset()
    ends[closer].say("the verdict")
    threading.Thread(target=ends[closer].link.close).start()

    other = ends[1 - closer]
    assert (other.hear(), other.hear(), other.peer.ended) == (Say("the verdict"), None, "closed")


def test_back_door_opens_to_no_other_key(ends):
    leader, follower = ends
    wire = leader.peer.wire
    with socket.create_connection(("127.0.0.1", follower.peer.way_back.port), TIMEOUT) as stray:
        stray.recv(4096)
        stray.sendall(messages.encode(Resume("钥匙", 0)) + messages.encode(Say("stray")))
        with pytest.raises(ConnectionResetError):
            stray.recv(4096)
    follower.say("still here")

    assert (leader.hear(), leader.peer.wire) == (Say("still here"), wire)
