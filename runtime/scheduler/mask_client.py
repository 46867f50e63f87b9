import os
import select
import time
from pathlib import Path

import zmq

from runtime.masks.process import MaskProcess
from runtime.protocol.masks import MaskRequest, ToMaskServer
from runtime.scheduler.leader import Leader

# How long a step waits for the masks of its rows. A row that misses it joins a later step.
_WAIT_SECONDS = 0.01


class MaskClient:
    """Carries the leader's requests to the grammar mask server, and the masks back.

    The server starts with the first grammar, on the cores that this process had when this object
    was made. If the server dies, so does the rank, and a restart replays the requests.
    """

    def __init__(self, folder: str | Path, size: int, max_running: int) -> None:
        """`size` is the model's vocabulary."""
        self._arguments = folder, size, max_running
        self._cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        self._server: MaskProcess | None = None
        self._asked: dict[int, float] = {}  # when, by key, until the reply
        self._slow: set[int] = set()  # keys whose last mask came late, and so are not waited for

    def send(self, leader: Leader, poller: zmq.Poller) -> None:
        """Pass on the leader's requests, and have the poller wake for what follows from them."""
        for message in leader.masks.take_requests():
            self._send(message)
        if self._server is not None:
            channel = self._server.channel
            channel.flush()
            writing = zmq.POLLOUT if channel.unsent else 0
            poller.register(channel.socket, zmq.POLLIN | writing)

    def exchange(self, leader: Leader, poller: zmq.Poller) -> None:
        """Send the requests, and give the leader the masks that come in time for its next step."""
        self.send(leader, poller)
        if self._server is None:
            return
        channel, readable = self._server.channel, select.poll()
        readable.register(channel.socket, select.POLLIN)
        while readable.poll(1000 * self._seconds_to_wait()):
            try:
                replies = channel.receive()
            except EOFError:
                raise RuntimeError("the process that computes grammars' masks has died") from None
            for reply in replies:
                if self._asked.pop(reply.key, None) is not None:
                    if reply.seconds > _WAIT_SECONDS:
                        self._slow.add(reply.key)
                    else:
                        self._slow.discard(reply.key)
                    leader.masks.receive(reply)

    def _seconds_to_wait(self) -> float:
        awaited = (asked for key, asked in self._asked.items() if key not in self._slow)
        return max(max(awaited, default=0.0) + _WAIT_SECONDS - time.monotonic(), 0.0)

    def _send(self, message: ToMaskServer) -> None:
        if self._server is None:
            self._server = MaskProcess(*self._arguments)
            if self._cpus is not None:
                os.sched_setaffinity(self._server.pid, self._cpus)
        self._server.channel.send(message)
        if isinstance(message, MaskRequest):
            self._asked[message.key] = time.monotonic()
        else:
            self._asked.pop(message.key, None)
            self._slow.discard(message.key)
