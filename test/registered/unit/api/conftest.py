import asyncio
import json
import tempfile
from functools import cache, partial
from pathlib import Path

import anthropic
import httpx
import httpx2
import openai
import pytest
from huggingface_hub import snapshot_download
from msgspec import structs

from devtools.models.chat_templates import byte_backend
from devtools.rigs.server import SMOLLM
from launcher.config.server_config import ServerConfig
from launcher.job.job import Job
from launcher.placement.interface import LeaderChannels
from launcher.serve.supervisor import Supervisor
from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.client.scheduler_client import SchedulerClient
from runtime.api.facts import ServerFacts
from runtime.api.http.app import create_app
from runtime.distributed.control.channels import Endpoints, Receiver, Sender
from runtime.grammar import load_vocabulary
from runtime.protocol.messages import (
    DroppedFrames,
    FromLeader,
    LeaderUpdate,
    RankInfo,
    Ready,
    RequestOutput,
    SchedulerStats,
    ToLeader,
)
from runtime.protocol.plan import Sample

IDLE = SchedulerStats(
    phase="pp",
    epoch=0,
    reason="boot",
    paused=False,
    running=0,
    waiting=0,
    pools={"kv": (8, 0, 0)},
    computed_tokens={},
    moved_bytes={},
    move_seconds={},
    evictions={},
    refusals={},
    cached_tokens={},
    anchor_miss_tokens=0,
    preemptions=0,
    flips_declined={},
    stall_overruns=0,
    steps=0,
    step_seconds={},
)


@pytest.fixture(scope="session")
def smollm_folder():
    patterns = ["*.json", "*.txt"]
    return Path(snapshot_download(SMOLLM, allow_patterns=patterns))


@pytest.fixture(scope="session")
def tokenizer(smollm_folder):
    return Tokenizer.load(smollm_folder)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class Rig:
    """The real front end, supervisor and sockets. The test plays the placement and the leader, to
    choose tokens, deaths and timing."""

    dropped = 0

    def __init__(self, folder, **flags):
        self.job = Job(ServerConfig("model", **flags), "", folder)
        self.scheduler = SchedulerClient(lambda: self.dropped)
        self.generations = 0
        self.started = asyncio.Event()
        self.start_error = None
        self.supervisor = Supervisor(self, self.scheduler)
        self.supervising = asyncio.create_task(self.supervisor.run())

    async def start(self, context, history):
        self.generations += 1
        if self.start_error:
            raise self.start_error
        endpoints = Endpoints(Path(tempfile.mkdtemp(dir=self.job.run_folder)))
        self.requests = Receiver(context, endpoints.requests, ToLeader)
        self.updates = Sender(context, endpoints.updates)
        self.unread = []
        self.death = asyncio.get_running_loop().create_future()
        self.started.set()
        return LeaderChannels(
            Sender(context, endpoints.requests), Receiver(context, endpoints.updates, FromLeader)
        )

    async def failure(self):
        return await self.death

    async def stall(self):
        return None

    async def stop(self):
        self.started.clear()

    async def boot(self, tokenizer, model_folder=Path(), **facts):
        await self.announce()
        await self.supervisor.booted.wait()
        facts = ServerFacts(
            model_name="model",
            vocabulary=49200,
            max_queued_requests=3,
            max_running_requests=2,
            config={"pp": 2},
            layouts=lambda: {"pp": {}, "tp": {}},
            model_folder=model_folder,
            **facts,
        )
        self.app = create_app(self.scheduler, tokenizer, facts)
        transport = httpx.ASGITransport(self.app)
        self.http = httpx.AsyncClient(transport=transport, base_url="http://flipserve")

    async def announce(self, context_length=256):
        """Finish a boot. The rank's pid is the number of its generation."""
        await self.until(self.started.is_set)
        rank = RankInfo(0, self.generations, "here", "cpu", 1, 100, 20)
        self.updates.send(Ready([rank], "reference", context_length, IDLE))
        await self.until(
            lambda: self.supervisor.booted.is_set() and self.scheduler.ready.ranks == [rank]
        )

    async def crash(self):
        """Once the front end has read all that was told. Returns when the supervisor has acted."""
        await self.until(self.started.is_set)
        await self.settle()
        generation = self.generations
        self.death.set_result("rank 0 died; see the log")
        await self.until(lambda: self.generations > generation or self.supervising.done())

    async def settle(self):
        """Until the front end has read all that was told: a `DroppedFrames` marks the end of it."""
        before = await self.metric("dropped_frames_total")
        self.updates.send(DroppedFrames(1))
        async with asyncio.timeout(20):
            while await self.metric("dropped_frames_total") == before:
                await asyncio.sleep(0.001)

    async def until(self, condition):
        async with asyncio.timeout(20):
            while not condition():
                await asyncio.sleep(0.001)

    async def health(self):
        return (await self.http.get("/health")).status_code

    async def metric(self, series):
        lines = (await self.http.get("/metrics")).text.splitlines()
        return next(
            float(each.split()[-1]) for each in lines if each.startswith(f"flipserve_{series} ")
        )

    def post(self, route, **body):
        return asyncio.create_task(self.http.post(route, json=body))

    async def hear(self):
        async with asyncio.timeout(10):
            while not self.unread:
                await asyncio.sleep(0.001)
                self.unread += self.requests.drain()
        return self.unread.pop(0)

    def tell(self, outputs=(), receipts=(), flips=(), admitted=(), **stats):
        keys, now = [submit.key for submit in admitted], structs.replace(IDLE, **stats)
        self.updates.send(LeaderUpdate([*outputs], [*receipts], [*flips], now, keys))

    def emit(self, submit, tokens, finish=None, error=None, **stats):
        top = [[(token, -0.5), (49199, -2.0)][: submit.sampling.top_logprobs] for token in tokens]
        sample = Sample(tokens, [-0.5] * len(tokens), top) if tokens else None
        self.tell([RequestOutput(submit.key, sample, 1, finish, error)], **stats)

    async def submitted(self, route, **body):
        """What the leader gets for a body."""
        reply = self.post(route, **body)
        submit = await self.hear()
        self.emit(submit, [100], "length")
        assert (await reply).status_code == 200
        return submit


@pytest.fixture
async def unbooted(request):
    flags = getattr(request, "param", {})
    with tempfile.TemporaryDirectory() as folder:  # pytest's own paths can be too long for a socket
        rig = Rig(folder, **flags)
        yield rig
        rig.supervising.cancel()
        await asyncio.gather(rig.supervising, return_exceptions=True)
        rig.scheduler.fail("the test is over")
        await rig.supervisor.stop()


@pytest.fixture
async def rig(unbooted, tokenizer, smollm_folder):
    await unbooted.boot(tokenizer, smollm_folder)
    return unbooted


TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# With the habits of Qwen's templates: one system message, first, and reasoning that the generation
# prompt opens or closes. Only the form of a call differs between the two.
TEMPLATE = r"""
{%- for tool in tools or [] %}
    {{- '<|im_start|>tool\n' + tool | tojson + '<|im_end|>\n' }}
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' if m.reasoning_content }}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {{- '<tool_call>\n' }}CALL{{ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined %}
        {{- '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}
    {%- endif %}
{%- endif %}
""".strip()
CALLS = {
    "hermes": "{{ call.function | tojson }}",
    "xml": r"""{{ '<function=' + call.function.name + '>\n' }}
        {%- for key, value in call.function.arguments.items() %}
            {{- '<parameter=' + key + '>\n' ~ value ~ '\n</parameter>\n' }}
        {%- endfor %}</function>""",
}


class Model:
    """A tokenizer with a token for each byte. Its tags are "added" tokens, "special" or "plain",
    unless `tags` lists its special tokens."""

    def __init__(self, folder, form, tags):
        special = tags if isinstance(tags, tuple) else TAGS * (tags == "special")
        backend = byte_backend(["<|im_start|>", "<|im_end|>", *special], TAGS * (tags == "added"))
        backend.save(str(folder / "tokenizer.json"))
        self.folder = folder
        self.end = backend.token_to_id("<|im_end|>")
        template = TEMPLATE.replace("CALL", CALLS[form]) if form in CALLS else form
        self.tokenizer = Tokenizer(json.loads(backend.to_str()), template, {}, [self.end])
        self.vocabulary = load_vocabulary(folder, backend.get_vocab_size())

    def encode(self, text):
        return self.tokenizer.encode(text, 1 << 20)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """By the form of its calls, or else its whole template."""
    return cache(lambda form, tags="added": Model(tmp_path_factory.mktemp("model"), form, tags))


class Puppet:
    """The real front end and the official clients, with a model that says what it is told."""

    def __init__(self, rig, model):
        self.rig, self.model = rig, model
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(rig.app))
        options = {"api_key": "none", "max_retries": 0, "http_client": http}
        self.openai = openai.AsyncOpenAI(base_url="http://flipserve/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url="http://flipserve", **options)

    async def answer(self, asking, text, finish="stop", step=9):
        """What a client gets when the model writes `text`, `step` tokens at a time."""
        asked = asyncio.ensure_future(asking)
        hearing = asyncio.ensure_future(self._submit())
        await asyncio.wait([asked, hearing], return_when=asyncio.FIRST_COMPLETED)
        if not hearing.done():
            hearing.cancel()
            pytest.fail(f"no request was made: {asked.result()}")
        self.submit = hearing.result()
        self.prompt = self.model.tokenizer.decode(self.submit.prompt, False)
        tokens = self.model.encode(text) + [self.model.end] * (finish == "stop")
        for start in range(0, len(tokens), step):
            self.rig.emit(self.submit, tokens[start : start + step])
            await asyncio.sleep(0.001)
        self.rig.emit(self.submit, [], finish, "rank 0 failed" if finish == "error" else None)
        return await asked

    async def _submit(self):
        while type(message := await self.rig.hear()).__name__ != "SubmitRequest":
            pass
        return message


@pytest.fixture
def puppet(unbooted, model):
    async def boot(form, tags="added", **facts):
        chosen = model(form, tags)
        unbooted.announce = partial(unbooted.announce, context_length=8192)
        await unbooted.boot(chosen.tokenizer, chosen.folder, **facts)
        return Puppet(unbooted, chosen)

    return boot
