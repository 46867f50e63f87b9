"""The test network: two namespaces and the link between them."""

import socket
import subprocess
import sys

import psutil
import pytest

from devtools.rigs.network import two_hosts

LISTEN = "import socket, sys; s = socket.create_server(('', 7000)); print(flush=True); input()"


def test_the_link_can_be_cut_and_restored_and_nothing_stays_behind():
    with two_hosts("100mbit") as hosts:
        if not hosts.isolated:
            pytest.skip("network namespaces need root and ip")

        def host_0_answers():
            script = f"import socket; socket.create_connection(('{hosts.addresses[0]}', 7000), 20)"
            command = [*hosts.prefixes[1], sys.executable, "-c", script]
            return subprocess.run(command, capture_output=True).returncode == 0

        command = [*hosts.prefixes[0], sys.executable, "-c", LISTEN]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
            server.stdout.readline()
            assert host_0_answers()
            hosts.cut()
            assert not host_0_answers()
            with socket.create_connection((hosts.client_address, 7000), 20) as client:
                near = client.getsockname()[0]
            hosts.restore()
            assert host_0_answers()
            server.communicate(b"\n")
        for prefix in hosts.prefixes:
            assert "rate 100Mbit" in subprocess.check_output([*prefix, "tc", "qdisc"], text=True)
    left = subprocess.check_output(["ip", "netns"], text=True)
    assert not any(prefix[-1] in left for prefix in hosts.prefixes)
    assert all(entry.address != near for each in psutil.net_if_addrs().values() for entry in each)


def test_without_namespaces_both_hosts_are_loopback(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)
    with two_hosts("1gbit") as hosts:
        assert (hosts.isolated, hosts.prefixes) == (False, ([], []))
        assert {*hosts.addresses, hosts.client_address} == {"127.0.0.1"}
        with pytest.raises(RuntimeError, match="no link to cut"):
            hosts.cut()
