"""A tensor port lets ranks in, and nobody else."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from runtime.distributed.cpu import handshake
from runtime.distributed.cpu.handshake import admit, dial

KEY, LOOPBACK, RANK = b"key", "127.0.0.1", (1, 0)


@pytest.fixture
def door():
    """The address of a listener that waits for RANK, and a check that RANK is who gets in."""
    with ThreadPoolExecutor(1) as pool, socket.create_server((LOOPBACK, 0)) as listener:
        admitted = pool.submit(admit, KEY, listener, [RANK])
        yield listener.getsockname()
        assert not admitted.done()
        with dial(KEY, RANK, LOOPBACK, listener.getsockname()) as caller:
            ((name, stream),) = admitted.result().items()
            with stream:
                assert (name, stream.getpeername()) == (RANK, caller.getsockname())


def wait_until_dropped(stream):
    with suppress(ConnectionResetError):
        while stream.recv(4096):
            pass


@pytest.mark.parametrize("words", [b"", b"\x01", b"GET / HTTP/1.1\r\n\r\n" * 10])
def test_a_stranger_who_talks_nonsense_or_leaves_is_dropped(door, words):
    with socket.create_connection(door, 60) as stranger:
        stranger.sendall(words)
        with suppress(OSError):  # dropped already
            stranger.shutdown(socket.SHUT_WR)
        wait_until_dropped(stranger)


@pytest.mark.parametrize(("key", "caller"), [(b"another", RANK), (KEY, (2, 0)), (KEY, (1, 1))])
def test_a_caller_needs_the_key_and_an_expected_name(door, key, caller):
    with socket.create_connection(door) as stream, pytest.raises(ConnectionError, match="closed"):
        handshake._introduce(stream, key, caller)


@pytest.fixture
def held():
    with ExitStack() as stack:
        yield stack


def test_silent_strangers_neither_pile_up_nor_keep_a_rank_out(held, door, monkeypatch):
    monkeypatch.setattr(handshake, "MAX_PENDING", 3)
    strangers = [held.enter_context(socket.create_connection(door, 60)) for _ in range(5)]
    for stranger in strangers[:2]:
        wait_until_dropped(stranger)


def test_a_listener_without_the_key_is_not_taken_for_a_rank():
    with (
        socket.create_server((LOOPBACK, 0)) as listener,
        socket.create_connection(listener.getsockname()) as stream,
        listener.accept()[0] as stranger,
    ):
        stranger.sendall(bytes(64))
        with pytest.raises(ConnectionError, match="not a rank"):
            handshake._introduce(stream, KEY, RANK)
