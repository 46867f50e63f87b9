"""The launcher's own sockets to the leader, from one generation of ranks to the next."""

from typing import NamedTuple

import zmq

from runtime.distributed.control.channels import Endpoints, Receiver, Sender
from runtime.protocol.messages import FromLeader, ToLeader


class LeaderChannels(NamedTuple):
    sender: Sender[ToLeader]
    receiver: Receiver[FromLeader]


class LeaderSockets:
    endpoints: Endpoints  # from `connect` on

    def __init__(self) -> None:
        self._receiver: Receiver[FromLeader] | None = None
        self._dropped_before = 0

    @property
    def dropped(self) -> int:
        return self._dropped_before + (self._receiver.dropped if self._receiver else 0)

    @property
    def loss(self) -> str | None:
        return self._receiver.loss if self._receiver else None

    def connect(self, context: zmq.Context, endpoints: Endpoints) -> LeaderChannels:
        """The last generation's receiver stays readable until this call."""
        self.close()
        self.endpoints = endpoints
        self._receiver = Receiver(context, endpoints.updates, FromLeader)
        return LeaderChannels(Sender(context, endpoints.requests), self._receiver)

    def close(self) -> None:
        if self._receiver is not None:
            self._receiver.close()
            self._dropped_before, self._receiver = self.dropped, None
