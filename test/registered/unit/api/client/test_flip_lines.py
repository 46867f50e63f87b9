"""A client that flips an idle server back and forth cannot fill the log."""

import logging

import pytest

from runtime.protocol.messages import FlipRecord

pytestmark = pytest.mark.anyio


async def test_idle_flips_are_all_counted_but_only_some_are_logged(rig, caplog):
    caplog.set_level(logging.INFO)
    idle = [FlipRecord("tp", epoch, 0, 0, 0, 0, 0.001, "requested") for epoch in range(1, 1001)]
    rig.tell(flips=[*idle, FlipRecord("tp", 1001, 2, 30, 0, 0, 0.001, "decode_ready")])
    await rig.settle()
    lines = [line for line in caplog.messages if line.startswith("[flip]")]
    assert len(lines) == 100 + 1
    assert "epoch=1001 requests=2" in lines[-1]
    assert await rig.metric('flips_total{direction="pp_to_tp"}') == 1001
