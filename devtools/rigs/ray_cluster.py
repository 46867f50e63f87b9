"""A real Ray cluster of two nodes that talks to nothing outside itself.

`ray start` cannot make one. Its head always runs the dashboard's process, which asks the clouds'
metadata services where it is, even with the dashboard and usage reporting turned off.
"""

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from devtools.rigs.cluster import node_prefixes
from devtools.rigs.network import Hosts
from devtools.rigs.server import free_port

QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, on any system: a process that was given no address takes the loopback one,
    # and does not look for the route to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "disabled",
}

_OBJECT_STORE_BYTES = 80 << 20  # about the least that Ray accepts


@contextmanager
def two_ray_nodes(hosts: Hosts, cpus: tuple[int, int]) -> Iterator[str]:
    """Yields the head's address. A launcher needs host 0's prefix, and `QUIET_RAY`."""
    port = free_port()
    with ExitStack() as stack:
        # Ray's Unix sockets are deep inside, and their paths are limited.
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        )
        for host, prefix in enumerate(node_prefixes(hosts, pin=True)):
            arguments = [host, hosts.addresses[host], hosts.addresses[0], port, cpus[host], folder]
            node = subprocess.Popen(
                [*prefix, sys.executable, "-m", __name__, *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, **QUIET_RAY, "RAY_worker_niceness": "0"},
                start_new_session=True,
            )
            stack.callback(_kill, node)
            assert node.stdout is not None
            if b"up\n" not in node.stdout:
                raise RuntimeError(f"Ray node {host} did not start; see its error above")
        yield f"{hosts.addresses[0]}:{port}"


def _kill(node: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(node.pid, signal.SIGKILL)
    node.wait()


def _be_node(host: str, address: str, head: str, port: str, cpus: str, folder: str) -> None:
    """Until standard input closes."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class NodeWithoutDashboard(Node):
        """A Ray node that starts no dashboard."""

        def start_api_server(self, **_: object) -> None:
            self._webui_url = ""

    assert "start_api_server" in vars(Node), "this Ray starts its dashboard in another way"
    role = {"gcs_server_port": int(port)} if host == "0" else {"gcs_address": f"{head}:{port}"}
    params = RayParams(
        node_ip_address=address,
        num_cpus=int(cpus),
        num_gpus=0,
        object_store_memory=_OBJECT_STORE_BYTES,
        temp_dir=folder,
        include_dashboard=False,
        include_log_monitor=host == "0",  # the nodes share a folder of logs
        no_monitor=True,
        **role,
    )
    NodeWithoutDashboard(params, head=host == "0")
    print("up", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    _be_node(*sys.argv[1:])
