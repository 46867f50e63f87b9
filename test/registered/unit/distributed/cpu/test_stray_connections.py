"""gloo's port is open only while the ranks connect, and a stray caller costs at most a retry."""

import socket
import struct
import time
from datetime import timedelta

import psutil
import pytest
import torch
from torch.distributed import ProcessGroupGloo

from devtools.rigs.collective_checks import noise, run_hosts
from devtools.rigs.forks import run_processes
from runtime.distributed.world import World
from runtime.errors import BootError

ONE_HOST, TWO_HOSTS = (0, 0, 0), (0, 0, 1)
JUNK = [b"", b"\x01", bytes(8), bytes(4096), b"GET / HTTP/1.1\r\n\r\n" * 10]
# What gloo's ranks send first.
RANKS_WORDS = [struct.pack("<q", number) for number in range(5)]


def listening():
    links = psutil.Process().net_connections("tcp")
    return {link.laddr for link in links if link.status == psutil.CONN_LISTEN}


@pytest.fixture
def visit(monkeypatch):
    """Have callers reach each rank's own new port before any peer can. Gives the ports so far."""
    create_device, ports, held = ProcessGroupGloo.create_device, [], []

    def arrange(words, times, leave=False):
        def create_and_call(**options):
            before, device = listening(), create_device(**options)
            ports.extend(listening() - before)
            for each in words if len(ports) <= times else ():
                held.append(caller := socket.create_connection(ports[-1]))
                caller.sendall(each)
                if leave:
                    caller.close()
            time.sleep(0.05)  # for gloo's thread to read them
            return device

        monkeypatch.setattr(ProcessGroupGloo, "create_device", create_and_call)
        return ports

    return arrange


def check_links(world):
    peers = [peer for peer in range(world.size) if peer != world.rank]
    for peer in peers:
        world.send(noise(world.rank * 8 + peer, 4096), peer)
    for peer in peers:
        world.receive(out := torch.empty(4096, dtype=torch.uint8), peer)
        assert torch.equal(out, noise(peer * 8 + world.rank, 4096))


@pytest.mark.parametrize("hosts", [ONE_HOST, TWO_HOSTS])
def test_a_connected_rank_accepts_no_connection(hosts, visit):
    inherited, ports = listening(), visit([], 0)

    def body(world):
        assert listening() == inherited
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(*ports)
        check_links(world)

    run_hosts(hosts, "float32", body)


@pytest.mark.parametrize(("hosts", "leave"), [(ONE_HOST, False), (TWO_HOSTS, True)])
def test_junk_during_the_boot_costs_nothing(hosts, leave, visit):
    ports = visit(JUNK, times=99, leave=leave)

    def body(world):
        check_links(world)
        assert len(ports) == 1

    run_hosts(hosts, "float32", body)


@pytest.mark.parametrize(("hosts", "leave"), [(ONE_HOST, True), (TWO_HOSTS, False)])
def test_a_caller_who_is_taken_for_a_rank_costs_one_retry(hosts, leave, visit, monkeypatch):
    inherited, ports = listening(), visit(RANKS_WORDS, times=1, leave=leave)
    monkeypatch.setattr("runtime.distributed.cpu.gloo_setup._TIMEOUT", timedelta(seconds=2))

    def body(world):
        check_links(world)
        assert (len(ports), listening()) == (2, inherited)

    run_hosts(hosts, "float32", body)


def test_ranks_that_can_never_connect_say_so(visit, folder, monkeypatch):
    visit(RANKS_WORDS, times=99)
    monkeypatch.setattr("runtime.distributed.cpu.gloo_setup._TIMEOUT", timedelta(seconds=0.05))

    def body(rank):
        with pytest.raises(BootError, match="could not connect to each other in 5 attempts"):
            World(rank, 2, folder)

    run_processes(2, body)


def test_a_message_may_take_longer_than_the_connecting_could(monkeypatch):
    monkeypatch.setattr("runtime.distributed.cpu.gloo_setup._TIMEOUT", timedelta(seconds=0.3))

    def body(world):
        time.sleep(0.6 * world.rank)
        check_links(world)

    run_hosts((0, 0), "float32", body)
