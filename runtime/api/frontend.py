import hashlib
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from runtime.api.budget import Claim, MemoryBudget
from runtime.api.chat.tokenizer import Tokenizer, TooManyTokens
from runtime.api.client.inbox import Inbox
from runtime.api.client.scheduler_client import SchedulerClient
from runtime.api.errors import bad_field, busy, overlong
from runtime.api.facts import ServerFacts
from runtime.api.fields import RID
from runtime.api.generation import CallReply, Generation
from runtime.api.grammar.check import GrammarChecker
from runtime.api.job_thread import JobThread
from runtime.api.recent import RecentBytes
from runtime.api.reply.stops import SearchTurns, StopPatterns
from runtime.api.request import MAX_CHOICES, ChatPrompt, GenerationRequest, Prompt, TextPrompt
from runtime.api.sampling import SamplingDefaults, for_choice, sampling_for, server_defaults
from runtime.protocol.messages import SubmitRequest
from runtime.protocol.plan import Sampling
from runtime.protocol.token_table import ENTRY_BYTES
from runtime.version import VERSION

T = TypeVar("T")

MAX_CALL_SIZE = 1 << 22  # each choice has its own copy of the prompt, at the leader or in a reply
MAX_ALTERNATIVES = 1 << 22  # of one call's replies, which are kept until a client reads them
MAX_STORED_OUTPUTS, MAX_STORED_CONVERSATIONS = 32 << 20, 64 << 20  # bytes, for the Responses API
_INLINE_BYTES = 4096  # about a millisecond of tokenizing
_LARGE_BYTES = 256 << 10
_CHOICE_BYTES = 4096  # of the objects that follow one choice
# The flags that can change the reply to a seeded request, if only by rounding.
_FINGERPRINTED = (
    *("model", "dtype", "quantization", "kv_cache_dtype", "chunked_prefill_size", "page_size"),
    *("pp_layer_partition", "speculative_algorithm", "speculative_num_draft_tokens"),
    *("anchor_dtype", "device", "kernel_backend", "pp", "tp", "decode_pp", "rank_weights"),
    *("flip_policy", "chat_template", "tool_call_parser", "reasoning_parser"),
    *("sparse_prefill_draft", "sparse_prefill_keep", "sparse_prefill_threshold"),
)


@dataclass(frozen=True)
class PreparedRequest:
    """A generation request that is tokenized, checked against the model, and ready to submit."""

    request: GenerationRequest
    prompt: list[int]
    boundaries: tuple[int, ...]
    max_new_tokens: int
    sampling: Sampling
    stop_tokens: frozenset[int]
    sparse_after: int | None
    patterns: StopPatterns  # of its whole call; empty until `compile_patterns`

    @property
    def nbytes(self) -> int:
        """The memory of its choices before their first tokens. The leader has each one's prompt."""
        request, tokens = self.request, len(self.prompt)
        table = ENTRY_BYTES * request.prompt_logprobs_width
        return tokens * table + request.n * (_CHOICE_BYTES + 8 * tokens)


class Frontend:
    """Tokenizes, checks and starts generation requests. It knows neither HTTP nor any wire API."""

    def __init__(
        self, scheduler: SchedulerClient, tokenizer: Tokenizer, facts: ServerFacts
    ) -> None:
        self.scheduler = scheduler
        self.tokenizer = tokenizer
        self.facts = facts
        self.defaults = server_defaults(facts)
        self.fingerprint = _fingerprint(facts, self.defaults)
        seed = facts.random_seed
        self._seeds = random.SystemRandom() if seed is None else random.Random(seed)
        self.recent_outputs = RecentBytes(MAX_STORED_OUTPUTS)
        self.recent_conversations = RecentBytes(MAX_STORED_CONVERSATIONS)
        self._search_turns = SearchTurns()
        self._check_grammars = GrammarChecker(facts)
        self.budget = MemoryBudget(facts.max_calls)
        self.encoder = JobThread("replies")
        self._prompts, self._large_prompts = JobThread("prompts"), JobThread("large prompts")
        self._ids = list(range(facts.vocabulary))

    async def compute(self, size: int, job: Callable[[], T]) -> T:
        """Run a job on `size` bytes of input: on a thread if large, so that streams go on."""
        if size <= _INLINE_BYTES:
            return job()
        return await (self._large_prompts if size > _LARGE_BYTES else self._prompts).run(size, job)

    def prepare(self, requests: list[GenerationRequest]) -> list[PreparedRequest]:
        """Tokenize and check the requests of one call. Any thread may call this."""
        choices = sum(request.n for request in requests)
        field = "n" if choices > len(requests) else requests[0].prompt_field.partition("[")[0]
        if choices > (limit := min(MAX_CHOICES, self.facts.max_open_requests)):
            flag = " or raise --max-queued-requests" if limit < MAX_CHOICES else ""
            raise bad_field(
                field,
                f"asks for {choices:,} replies but one call may have {limit:,}; "
                f"split the call{flag}",
            )
        prepared, size, patterns = [], 0, StopPatterns()
        width = sum(request.n * (request.top_logprobs or 0) for request in requests)
        for request in requests:
            prepared.append(self._prepare(request, width, patterns))
            tokens = len(prepared[-1].prompt) * max(request.prompt_logprobs_width, 1)
            size += request.n * (tokens + len(request.grammar or ""))
            if size > MAX_CALL_SIZE and choices > 1:
                raise bad_field(
                    field,
                    f"asks for replies that have more than {MAX_CALL_SIZE:,} prompt "
                    "tokens, prompt logprobs and characters of grammar in all; split the call",
                )
        return prepared

    async def check_grammars(self, requests: list[GenerationRequest]) -> None:
        await self._check_grammars({it.grammar: it.grammar_field for it in requests if it.grammar})

    async def compile_patterns(self, prepared: list[PreparedRequest]) -> None:
        """Compile a call's stop patterns, which may take as long as its slowest search."""
        if patterns := [it for each in prepared for it in each.request.options.patterns]:
            async with self._search_turns.turn():
                for pattern in patterns:
                    prepared[0].patterns.add(pattern)

    def check_room(self, choices: int) -> None:
        self.scheduler.check_admitting()
        stats = self.scheduler.stats
        can_run = stats.running if stats.paused else self.facts.max_running_requests
        if self.scheduler.open_requests + choices - can_run > self.facts.max_queued_requests:
            raise busy(
                f"the queue holds {self.facts.max_queued_requests:,} requests and has no room for "
                f"{choices:,} more; retry later or raise --max-queued-requests"
            )

    def start(
        self, prepared: list[PreparedRequest], rid: str, arrived: float, claim: Claim
    ) -> CallReply:
        """Admit all choices or none. Nothing awaits between the count and the sends, so bursts
        count right. `rid` is for the requests that have none."""
        self.check_room(sum(each.request.n for each in prepared))
        claim.commit()
        generations = []
        for each in prepared:
            inboxes = [self._submit(each, n, rid, arrived) for n in range(each.request.n)]
            generations += [
                Generation(
                    self.scheduler, self.tokenizer, each.request, inbox, inboxes[0], each.patterns
                )
                for inbox in inboxes
            ]
        searches = self._search_turns if prepared[0].patterns.compiled else None
        return CallReply(generations, claim, searches)

    def tokenize(self, prompt: Prompt, limit: int) -> list[int]:
        if isinstance(prompt, TextPrompt):
            return self.tokenizer.encode(prompt.text, limit, prompt.add_special_tokens)
        if isinstance(prompt, ChatPrompt):
            variables = {**self.facts.template_defaults, **prompt.variables}
            return self.tokenizer.encode_chat(prompt.messages, variables, limit)
        return prompt

    def check_tokens(self, tokens: list[int], field: str) -> None:
        if tokens and not 0 <= min(tokens) <= max(tokens) < self.facts.vocabulary:
            raise bad_field(
                field,
                "has a token outside the model's vocabulary; "
                f"use ids from 0 to {self.facts.vocabulary - 1}",
            )

    def _prepare(
        self, request: GenerationRequest, width: int, patterns: StopPatterns
    ) -> PreparedRequest:
        """Prepare one request. `width` counts the call's alternatives for one token per choice."""
        if request.rid is not None and not RID.fullmatch(request.rid):
            raise bad_field("rid", "must be 1 to 128 letters, digits or any of _.:/+@#-")
        self.check_tokens(request.options.stop_token_ids, "stop_token_ids")
        self.check_tokens([*map(int, request.options.logit_bias)], "logit_bias")
        context = self.scheduler.ready.context_length
        prompt = self._prompt(request, context)
        is_chat = isinstance(request.prompt, ChatPrompt)
        ends = self.tokenizer.boundaries(prompt) if is_chat else ()
        stop_tokens = self._stop_tokens(request)
        seed = self._seeds.getrandbits(63)
        sampling = sampling_for(request, self.defaults, stop_tokens, self.facts.vocabulary, seed)
        cap = self.facts.generation_overrides.get("max_new_tokens") or sys.maxsize
        length = _reply_length(request, len(prompt), context, width, cap)
        sparse_after = self._sparse_after(request, prompt)
        return PreparedRequest(
            request, prompt, ends, length, sampling, stop_tokens, sparse_after, patterns
        )

    def _sparse_after(self, request: GenerationRequest, tokens: list[int]) -> int | None:
        """Return where sparse prefill may begin, or None. Prompt logprobs need every token, and
        several dense choices share one prefill, where sparse ones would each have their own."""
        threshold, prompt = self.facts.sparse_threshold, request.prompt
        if threshold is None or len(tokens) < threshold or not request.options.sparse_prefill:
            return None
        if request.wants_prompt_logprobs or request.n > 1:
            return None
        if isinstance(prompt, ChatPrompt):
            return self.tokenizer.preamble(prompt.messages, prompt.variables, tokens)
        return 0

    def _prompt(self, request: GenerationRequest, context: int) -> list[int]:
        field, pages = request.prompt_field, sum(self.scheduler.ready.stats.pools["kv"])
        pooled = pages * self.facts.config.get("page_size", 0) == context
        flags = "--max-total-tokens or --mem-fraction-static" if pooled else "--context-length"
        remedy = f"shorten it or raise {flags}"
        try:
            prompt = self.tokenize(request.prompt, context)
        except TooManyTokens as error:
            problem = f"your {field} resulted in {error}; {remedy}"
            raise overlong(problem, field, context + 1, context) from None
        if not prompt or (isinstance(request.prompt, TextPrompt) and not request.prompt.text):
            raise bad_field(field, "is empty; send at least one token")
        if len(prompt) >= context:
            problem = f"your {field} resulted in {len(prompt)} tokens, and the reply needs one"
            raise overlong(f"{problem}; {remedy}", field, len(prompt) + 1, context)
        self.check_tokens(prompt, field)
        prompt[:] = map(self._ids.__getitem__, prompt)  # with shared ids, a token takes 8 bytes
        return prompt

    def _stop_tokens(self, request: GenerationRequest) -> frozenset[int]:
        # A special token or a parser's tag leaves no text to match, so a stop string that spells
        # one stops on its id.
        options, added = request.options, self.tokenizer.added_tokens
        textless = self.tokenizer.special_ids | request.visible_tokens
        spelled = [added[stop] for stop in options.stops if added.get(stop) in textless]
        # Nothing else may follow a complete grammar.
        endless = options.ignore_eos and request.grammar is None
        ends = () if endless else self.tokenizer.stop_tokens
        return frozenset((*options.stop_token_ids, *spelled, *ends))

    def _submit(self, prepared: PreparedRequest, choice: int, rid: str, arrived: float) -> Inbox:
        request = prepared.request
        submit = SubmitRequest(
            key=self.scheduler.new_key(),
            rid=request.rid or rid,
            prompt=prepared.prompt,
            max_new_tokens=max(prepared.max_new_tokens, 1),  # which `Generation` then drops
            sampling=for_choice(prepared.sampling, choice),
            stop_tokens=prepared.stop_tokens,
            priority=request.priority,
            cache_salt=request.cache_salt,
            boundaries=prepared.boundaries,
            wants_prompt_logprobs=request.wants_prompt_logprobs and choice == 0,
            sparse_after=prepared.sparse_after,
            call=hash((rid, arrived)),
        )
        return self.scheduler.submit(submit, arrived)


def _fingerprint(facts: ServerFacts, defaults: SamplingDefaults) -> str:
    """Make OpenAI's `system_fingerprint`, which replicas share and a restart keeps."""
    flags = [facts.config.get(name) for name in _FINGERPRINTED]
    settings = VERSION, flags, defaults, dict(facts.template_defaults)
    return "fp_" + hashlib.blake2b(repr(settings).encode(), digest_size=5).hexdigest()


def _reply_length(
    request: GenerationRequest, prompt: int, context: int, width: int, cap: int
) -> int:
    """Return the reply's token limit, which the operator's `cap` lowers.

    A default shrinks to fit the context. So does a chat's own limit, since agents ask for more than
    a small context holds, whatever their history. Any other must fit.
    """
    min_tokens, max_tokens, room = request.options.min_tokens, request.max_tokens, context - prompt
    default, field = request.default_max_tokens or room, request.prompt_field
    if max_tokens == -1:
        max_tokens, default = None, room
    if min_tokens > (limit := cap if max_tokens is None else min(max_tokens, cap)):
        problem = f"is {min_tokens:,} but the reply may have {limit:,} tokens"
        raise bad_field("min_tokens", f"{problem}; lower it")
    if max_tokens is not None:
        max_tokens = min(limit, room) if isinstance(request.prompt, ChatPrompt) else limit
    given = (request.max_tokens_field, max_tokens or 0), ("min_tokens", min_tokens)
    for name, wanted in given:
        if wanted > room:
            problem = f"you requested {prompt + wanted} tokens, {prompt} of them in {field}"
            remedy = f"lower {name} to {room} or shorten {field}"
            raise overlong(f"{problem}; {remedy}", name, prompt + wanted, context)
    if max_tokens is None:
        max_tokens = max(min_tokens, min(default, cap, room))
    if request.top_logprobs:
        room = MAX_ALTERNATIVES // width
    for name, wanted in given:
        if wanted > room:
            raise bad_field(
                name,
                f"is {wanted:,}, but one call's logprobs may list {MAX_ALTERNATIVES:,} "
                f"alternatives; lower it to {room:,}, or ask for fewer alternatives or choices",
            )
    return min(max_tokens, room)
