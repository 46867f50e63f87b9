import socket
import subprocess
import sys
import weakref
from pathlib import Path

from runtime.children import child_environment
from runtime.masks.channel import SocketChannel
from runtime.protocol.masks import MaskReply


class MaskProcess:
    """Starts a mask server as a child process. It ends with this object, and its workers too."""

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
        self.channel: SocketChannel[MaskReply] = SocketChannel(ours, MaskReply)
        self.close = weakref.finalize(self, _end, child, ours)


def _end(child: "subprocess.Popen[bytes]", end: socket.socket) -> None:
    end.close()
    child.kill()
    child.wait()
