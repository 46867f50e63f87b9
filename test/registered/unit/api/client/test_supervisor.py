"""When the supervisor restarts the ranks, and when it gives up, with the test as the ranks."""

import asyncio

import pytest

from launcher.serve.supervisor import MAX_FRUITLESS_RESTARTS
from runtime.errors import BootError
from runtime.protocol.messages import CommandResult, Ping

pytestmark = pytest.mark.anyio

IMPATIENT = pytest.mark.parametrize("unbooted", [{"watchdog_timeout": 1}], indirect=True)


async def test_a_failure_of_the_first_boot_is_final(unbooted):
    await unbooted.started.wait()
    unbooted.death.set_result("rank 0 died; see the log")
    with pytest.raises(BootError, match=r"^rank 0 died; see the log$"):
        await unbooted.supervising
    assert unbooted.generations == 1


async def test_restarts_without_progress_are_bounded_and_a_reply_renews_the_count(rig):
    for _ in range(MAX_FRUITLESS_RESTARTS):
        await rig.crash()
        await rig.announce()
    rig.post("/v1/completions", prompt="Hi")
    rig.emit(await rig.hear(), [100], "stop")
    for _ in range(MAX_FRUITLESS_RESTARTS):
        await rig.crash()
        await rig.announce()
    await rig.crash()
    with pytest.raises(BootError, match="5 restarts in a row made no progress: rank 0 died"):
        await rig.supervising


async def test_the_first_token_of_a_replay_does_not_renew_the_count(rig):
    for _ in range(MAX_FRUITLESS_RESTARTS - 1):
        await rig.crash()
        await rig.announce()
    rig.post("/v1/completions", prompt="Hi")
    rig.emit(await rig.hear(), [100])
    await rig.crash()
    await rig.announce()
    rig.emit(await rig.hear(), [101])
    await rig.crash()
    assert rig.supervising.done()
    with pytest.raises(BootError, match="made no progress"):
        await rig.supervising


async def test_a_client_that_hangs_up_after_each_crash_cannot_end_the_server(rig):
    for _ in range(2 * MAX_FRUITLESS_RESTARTS):
        reply = rig.post("/generate", text="Hi", rid="poison")
        rig.tell(admitted=[await rig.hear()])
        await rig.crash()
        assert not rig.supervising.done()
        await rig.post("/abort_request", rid="poison")
        await reply
        await rig.announce()


async def test_ranks_that_cannot_be_started_are_tried_again(rig):
    rig.start_error = BootError("a GPU is missing; add one")
    await rig.crash()
    rig.start_error = None
    await rig.announce()
    assert rig.generations == 3


@IMPATIENT
async def test_a_restart_whose_boot_hangs_is_given_up_for_another(rig):
    await rig.crash()
    await rig.until(lambda: rig.generations == 3)
    assert await rig.health() == 503


@IMPATIENT
async def test_idle_ranks_live_as_long_as_they_answer_pings(rig):
    for _ in range(15):  # each follows two of the watchdog's twenty looks
        ping = await rig.hear()
        assert ping.action == Ping()
        rig.tell(receipts=[CommandResult(ping.ticket)])
    assert rig.generations == 1
    await rig.until(lambda: rig.generations == 2)
    assert "no progress for 1 s" in (await rig.http.get("/health")).text


@IMPATIENT
async def test_a_long_prefill_is_progress_and_is_not_pinged_but_mere_news_is_not(rig):
    rig.post("/v1/completions", prompt="Hi")
    while not hasattr(message := await rig.hear(), "prompt"):
        rig.tell(receipts=[CommandResult(message.ticket)])
    for chunk in range(1, 9):
        rig.tell(computed_tokens={"pp": {"prefill": chunk}})
        await asyncio.sleep(0.2)
    assert (rig.generations, rig.unread + rig.requests.drain()) == (1, [])

    for waiting in range(200):
        if rig.generations > 1:
            break
        rig.tell(computed_tokens={"pp": {"prefill": 8}}, waiting=waiting)
        await asyncio.sleep(0.05)
    assert rig.generations == 2
