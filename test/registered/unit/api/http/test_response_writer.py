import asyncio

from runtime.api.budget import MemoryBudget
from runtime.api.http.response_writer import ResponseWriter
from runtime.api.job_thread import JobThread

CHUNK = 128 << 10


def test_a_huge_reply_is_encoded_while_smaller_ones_keep_the_encoder_busy():
    encoder, budget, now, sent_at = JobThread("replies"), MemoryBudget(None), 0.0, []

    def pieces(count, size):
        nonlocal now
        for _ in range(count):
            now += 0.01
            yield bytes(size)

    async def discard(message):
        pass

    async def stream():
        async with budget.claim() as claim:
            writer = ResponseWriter(discard, claim, encoder)
            while not sent_at and now < 30:
                await writer.send_pieces(pieces(1, 40_000), 40_000)

    async def huge():
        async with budget.claim() as claim:
            await ResponseWriter(discard, claim, encoder).send_json(pieces(3, CHUNK), 10**8)
        sent_at.append(now)

    async def race():
        asyncio.get_running_loop().time = lambda: now  # only encoding takes time
        await asyncio.gather(stream(), stream(), stream(), huge())

    asyncio.run(race())
    assert 1 < sent_at[0] < 5  # the smaller ones go first, for about a second before each chunk
