"""Starts a mask server."""

import socket
import subprocess
import sys
import weakref
from pathlib import Path

from runtime.children import child_environment
from runtime.masks.channel import Channel
from runtime.protocol.masks import MaskReply


class MaskProcess:
    """The server ends with this object or its process, and the workers end with the server."""

    def __init__(self, folder: str | Path, size: int, max_workers: int) -> None:
        """`size` is the model's vocabulary. Requests may be sent at once, and never block."""
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = map(str, (theirs.fileno(), size, max_workers, folder))
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "runtime.masks.server", *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is for its owner
            )
        ours.setblocking(False)
        self.pid = child.pid
        self.channel: Channel[MaskReply] = Channel(ours, MaskReply)
        self.close = weakref.finalize(self, _end, child, ours)


def _end(child: "subprocess.Popen[bytes]", end: socket.socket) -> None:
    end.close()
    child.kill()
    child.wait()
