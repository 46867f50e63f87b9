"""What holds before the launcher's event loop runs, as while a model is downloaded."""

import signal

import pytest

from launcher.serve.http_server import listen
from launcher.serve.signals import stop_on_signal
from runtime.errors import BootError


def test_the_port_is_taken_from_the_first_moment():
    with listen("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(BootError, match=f"cannot listen on 127.0.0.1:{port}"):
            listen("127.0.0.1", port)
    listen("127.0.0.1", port).close()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_leaves_quietly_and_a_second_does_not_cut_the_tidying_short(number):
    before, done = signal.getsignal(number), []
    with stop_on_signal():
        try:
            signal.raise_signal(number)
            done.append("went on")
        finally:
            signal.raise_signal(number)
            done.append("tidied")
    assert done == ["tidied"]
    assert signal.getsignal(number) == before
