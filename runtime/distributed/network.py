"""Where the ranks of a server on several hosts are, and how they find each other."""

import ipaddress
import socket
from dataclasses import dataclass, field
from itertools import groupby

import psutil

from runtime.errors import BootError


@dataclass(frozen=True)
class Network:
    """Which host each rank is on and where the ranks meet, as one host sees it. All fields but
    `address` are the same on every host."""

    hosts: tuple[int, ...]  # of each rank; a host's ranks are consecutive
    address: str  # this host's IP on the interface that reaches the leader
    store_host: str  # where rank 0 holds the rendezvous
    store_port: int  # fresh for each generation of ranks
    wire_dtype: str  # the model's dtype
    secret: str = field(default="", repr=False)  # a peer must prove that it knows this

    def __post_init__(self) -> None:
        if len(list(groupby(self.hosts))) != len(set(self.hosts)):
            raise ValueError(f"each host's ranks must be consecutive, unlike in {self.hosts}")
        if self.wire_dtype not in ("bfloat16", "float16", "float32"):
            raise ValueError(f"activations cannot travel as {self.wire_dtype}")

    @property
    def as_bfloat16(self) -> bool:
        """Whether activations cross between hosts as bfloat16.

        A float16 model's do too: its residual stream is float32 and can pass 65,504, where
        float16 ends.
        """
        return self.wire_dtype != "float32"

    def parts(self, members: range) -> list[range]:
        """Cut consecutive ranks where the host changes."""
        runs = [list(run) for _, run in groupby(members, self.hosts.__getitem__)]
        return [range(run[0], run[-1] + 1) for run in runs]

    def neighbours(self, rank: int) -> range:
        """The ranks on a rank's host, itself included."""
        first = self.hosts.index(self.hosts[rank])
        return range(first, first + self.hosts.count(self.hosts[rank]))

    def interface(self) -> str:
        """The name of the interface that has `address`."""
        wanted = ipaddress.ip_address(self.address)
        for name, entries in psutil.net_if_addrs().items():
            for entry in entries:
                if entry.family in (socket.AF_INET, socket.AF_INET6):
                    found = ipaddress.ip_address(entry.address.partition("%")[0])
                    # The loopback interface answers for its whole range but lists one address.
                    if found == wanted or (found.is_loopback and wanted.is_loopback):
                        return name
        raise BootError(f"no network interface of this host has the address {self.address}")
