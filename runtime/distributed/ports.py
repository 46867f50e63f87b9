"""Closes a TCP port that a library listens on, and keeps the connections that it has accepted.

gloo has no call for that, and ZMQ's `unbind` ends those connections too.
"""

import os
import select
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LONGEST_TEMP = 80  # a Unix socket's path has at most 107 bytes


def listening_descriptors() -> set[int]:
    """The file descriptors of this process's TCP listeners."""
    found = set()
    for descriptor in _open_descriptors():
        with suppress(OSError), borrow_socket(descriptor) as each:
            is_tcp = each.family in (socket.AF_INET, socket.AF_INET6)
            if is_tcp and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                found.add(descriptor)
    return found


@contextmanager
def borrow_socket(descriptor: int) -> Iterator[socket.socket]:
    """A library's socket, left open afterwards. Raises OSError if it is no socket."""
    borrowed = socket.socket(fileno=descriptor)
    try:
        yield borrowed
    finally:
        borrowed.detach()


def stop_listening(descriptor: int) -> None:
    """Close the listener at `descriptor`, and put one there that nobody can reach.

    The library's thread may be about to accept on the descriptor, and will one day take it out of
    its epoll set. Either would abort the process if it failed.
    """
    with socket.socket(socket.AF_UNIX) as unreachable:
        fits = len(tempfile.gettempdirb()) <= _LONGEST_TEMP
        with tempfile.TemporaryDirectory(dir=None if fits else "/tmp") as folder:
            unreachable.bind(f"{folder}/closed")
        unreachable.listen()
        unreachable.setblocking(False)
        watchers = [each for each in _open_descriptors() if _unwatch(each, descriptor)]
        os.dup2(unreachable.fileno(), descriptor, inheritable=False)
    for watcher in watchers:
        with select.epoll.fromfd(os.dup(watcher)) as epoll:
            epoll.register(descriptor, 0)


def _unwatch(watcher: int, descriptor: int) -> bool:
    """Take `descriptor` out of `watcher`, if that is an epoll set and has it."""
    with suppress(OSError):
        if os.readlink(f"/dev/fd/{watcher}") == "anon_inode:[eventpoll]":
            with select.epoll.fromfd(os.dup(watcher)) as epoll:
                epoll.unregister(descriptor)
            return True
    return False


def _open_descriptors() -> list[int]:
    return [int(name) for name in os.listdir("/dev/fd")]
