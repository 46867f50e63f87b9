"""A real nginx in front of a server, for tests."""

import shutil
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from devtools.rigs.server import free_port, wait_until

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")


@contextmanager
def nginx(locations: str) -> Iterator[int]:
    """Serve these `location` blocks on loopback, and yield the port."""
    assert NGINX is not None, "nginx is not on PATH"
    port = free_port()
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
    config = (
        "daemon off; master_process off; pid pid; events {}\n"
        f"http {{ access_log off; {folders} server {{ listen 127.0.0.1:{port}; {locations} }} }}"
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(config)
        with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:

            def listens() -> bool:
                assert process.poll() is None, "nginx has exited; its log is on stderr"
                with socket.socket() as probe:
                    return probe.connect_ex(("127.0.0.1", port)) == 0

            try:
                wait_until(listens, "nginx")
                yield port
            finally:
                process.kill()
