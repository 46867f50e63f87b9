"""A channel between hosts lets in only its own, and never skips a message unnoticed."""

import pickle
import socket
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace

import psutil
import pytest
import zmq

from devtools.rigs.server import free_port
from runtime.distributed.control import channels
from runtime.distributed.control.channels import Receiver, Sender
from runtime.distributed.control.curve import ClusterKeys, SecureAddress

KEYS, OTHER_KEYS = ClusterKeys(b"ours"), ClusterKeys(b"theirs")


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture
def context():
    context = zmq.Context()
    yield context
    context.destroy(linger=0)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def address(port):
    return SecureAddress(f"tcp://127.0.0.1:{port}", KEYS)


@pytest.fixture
def receiver(context, address):
    receiver = Receiver(context, address, str)
    yield receiver
    receiver.close()


@pytest.mark.parametrize("size", [(32 << 20) - 21, 65 << 20])  # the first fills one piece exactly
def test_a_message_may_be_larger_than_a_frame(context, address, receiver, size):
    sender, text = Sender(context, address), "x" * size
    sender.send(text, [zmq.Frame(b"payload")])
    sender.send("next")
    arrived = []
    eventually(lambda: arrived.extend(receiver.drain_with_payload()) or len(arrived) == 2)
    assert [(len(each), *map(bytes, payload)) for each, payload in arrived] == [
        (size, b"payload"),
        (4,),
    ]


def test_messages_sent_before_anyone_listens_arrive_in_order(context, address):
    sender = Sender(context, address)
    for word in "abc":
        sender.send(word)
    receiver = Receiver(context, address, str)
    assert [receiver.receive() for _ in range(3)] == ["a", "b", "c"]
    assert (receiver.dropped, receiver.loss) == (0, None)
    receiver.close()


@pytest.mark.parametrize("knows", ["nothing", "other keys", "the listener's public key"])
def test_a_stranger_is_turned_away_and_counted(knows, context, address, receiver):
    with context.socket(zmq.PUSH) as stranger:
        stranger.linger, stranger.reconnect_ivl = 0, -1
        if knows != "nothing":
            stranger.curve_publickey, stranger.curve_secretkey = OTHER_KEYS.pair("connects")
            keys = OTHER_KEYS if knows == "other keys" else KEYS
            stranger.curve_serverkey = keys.pair("listens")[0]
        stranger.connect(address.url)
        eventually(lambda: receiver.dropped == 1)
    sender = Sender(context, address)
    sender.send("ours")
    assert (receiver.receive(), receiver.dropped) == ("ours", 1)


def test_a_peer_that_leaves_is_no_stranger_but_one_that_is_not_zmq_is(address, port, receiver):
    with zmq.Context() as context:
        sender = Sender(context, address)
        sender.send("ours")
        assert receiver.receive() == "ours"
        context.destroy()
    with socket.create_connection(("127.0.0.1", port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
    eventually(lambda: receiver.dropped)
    assert (receiver.wait(), receiver.dropped) == (None, 1)


def test_nothing_is_sent_to_a_listener_with_other_keys(context, address):
    impostor = Receiver(context, SecureAddress(address.url, OTHER_KEYS), str)
    sender = Sender(context, address)
    sender.send("a prompt")
    eventually(lambda: impostor.dropped)
    assert impostor.drain() == []
    impostor.close()


def test_a_malformed_frame_is_dropped_and_counted(context, address, receiver):
    with context.socket(zmq.PUSH) as peer:
        address.connect(peer)
        for frame in b"", b"short", bytes(16) + pickle.dumps("a pickle"):
            peer.send(frame)
        eventually(lambda: receiver.drain() == [] and receiver.dropped == 3)
    assert receiver.loss is None


class Relay:
    """One TCP connection, whose bytes pass only while `carry` runs."""

    def __init__(self, near, far):
        self.ends, self.seen = {near: far, far: near}, b""

    def carry(self, receiver):
        """Until something reaches the receiver."""
        while not receiver.socket.poll(0):
            for end in zmq.select(list(self.ends), [], [], 0.01)[0]:
                source = next(each for each in self.ends if end in (each, each.fileno()))
                self.seen += (data := source.recv(1 << 16))
                self.ends[source].sendall(data)
        return receiver.drain()


@contextmanager
def relayed(listener, port):
    with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", port)) as far:
        yield Relay(near, far)


@pytest.mark.parametrize("swallowed", [False, True])
def test_a_reconnect_is_harmless_unless_it_lost_a_message(swallowed, context, port, receiver):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        sender = Sender(
            context, SecureAddress(f"tcp://127.0.0.1:{listener.getsockname()[1]}", KEYS)
        )
        with relayed(listener, port) as relay:
            sender.send("a secret prompt")
            assert relay.carry(receiver) == ["a secret prompt"]
            assert b"secret" not in relay.seen
            if swallowed:
                sender.send("lost")
                next(iter(relay.ends)).recv(1 << 16)
        with relayed(listener, port) as relay:
            sender.send("next")
            assert relay.carry(receiver) == ([] if swallowed else ["next"])
    assert (receiver.loss is not None) == swallowed


def accepted(port):
    """The states of this process's sockets at that port."""
    links = psutil.Process().net_connections("tcp")
    return [link.status for link in links if link.laddr.port == port]


def test_a_port_closes_once_all_its_senders_are_connected(context, address, port):
    with closing(Receiver(context, replace(address, peers=2), str)) as receiver:
        first = Sender(context, address)
        first.send("first")
        assert receiver.receive() == "first"
        socket.create_connection(("127.0.0.1", port)).close()
        eventually(lambda: receiver.dropped == 1)
        second = Sender(context, address)
        eventually(lambda: accepted(port) == [psutil.CONN_ESTABLISHED] * 2)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
        for sender in first, second:
            sender.send("later")
            assert (receiver.receive(), receiver.loss) == ("later", None)


def test_a_connection_that_breaks_after_that_is_a_loss(context, address, port, monkeypatch):
    monkeypatch.setattr(channels, "_BROKEN_SECONDS", 0)
    with (
        closing(Receiver(context, replace(address, peers=1), str)) as receiver,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        sender = Sender(
            context, SecureAddress(f"tcp://127.0.0.1:{listener.getsockname()[1]}", KEYS)
        )
        with relayed(listener, port) as relay:
            sender.send("ours")
            assert (relay.carry(receiver), receiver.loss) == (["ours"], None)
        eventually(lambda: receiver.loss)
        assert f"{address.url} broke" in receiver.loss


def test_silent_callers_neither_pile_up_nor_push_out_a_sender(context, address, port, receiver):
    first = Sender(context, address)
    first.send("before")
    assert receiver.receive() == "before"
    with ExitStack() as stack:
        place = "127.0.0.1", port
        callers = [stack.enter_context(socket.create_connection(place, 10)) for _ in range(100)]
        for caller in callers[:36]:
            with suppress(ConnectionResetError):
                while caller.recv(4096):
                    pass
        eventually(lambda: accepted(port).count(psutil.CONN_ESTABLISHED) == 1 + 64)
        for sender in first, Sender(context, address):
            sender.send("after")
            assert (receiver.receive(), receiver.loss) == ("after", None)
        eventually(lambda: receiver.dropped == 37)
