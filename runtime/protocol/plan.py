"""What the leader tells every rank, and what each rank answers."""

from typing import Literal

from msgspec import Struct

Phase = Literal["pp", "tp"]
"""Names a layout by its role: "pp" is the prefill layout, and "tp" the decode layout."""

Pool = Literal["kv", "state", "anchor"]
POOLS: tuple[Pool, ...] = ("kv", "state")  # that every server reports, even if one is empty

MAX_TOP_LOGPROBS = 20
MAX_DRAFTS = 64  # in one step, over all its rows


def other_phase(phase: Phase) -> Phase:
    return "tp" if phase == "pp" else "pp"


class WireStruct(Struct, frozen=True, array_like=True, gc=False):
    """The base of everything on the wire. Values form no cycles, so the collector skips them."""


class Sampling(WireStruct, frozen=True):
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 is no limit
    seed: int = 0  # 0 <= seed < 2**63
    top_logprobs: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0  # these two count the reply's tokens
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0  # and this one the prompt's too
    logit_bias: tuple[tuple[int, float], ...] = ()  # no token twice
    min_tokens: int = 0  # the reply has this many before one of `stop_tokens` can be drawn
    stop_tokens: tuple[int, ...] = ()  # the only ones that may follow a complete `grammar`
    grammar: str | None = None  # llguidance's, which the front end has validated; ranks get masks

    @property
    def needs_history(self) -> bool:
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        return penalties != (0, 0, 1)


class TokenHistory(WireStruct, frozen=True):
    """A request's tokens when an attempt begins. Penalties are rebuilt from them."""

    prompt: list[int]  # each of its tokens once, if there is a repetition penalty
    reply: list[int]


class Stamp(WireStruct, frozen=True):
    """Names a page or a slot by what the leader believes it holds: by default, nothing."""

    index: int
    generation: int
    layout: Phase | None = None
    position: int = 0  # tokens of the sequence up to the end of these bytes
    digest: int = 0  # of those tokens


class Flip(WireStruct, frozen=True, tag=True):
    """Run what follows in this layout."""

    phase: Phase


class Move(WireStruct, frozen=True, tag=True):
    """Bring pages or slots from the other layout into the running one, in place."""

    pool: Pool
    stamps: list[Stamp]


class OpenSequence(WireStruct, frozen=True, tag=True):
    """Begin a sequence: one attempt at a request. With an anchor, copy it into the slot."""

    sequence: int
    rid: str
    sampling: Sampling
    salt: int  # the digest of no tokens
    slot: Stamp | None
    anchor: Stamp | None
    history: TokenHistory | None = None  # if the sampling needs it


class SetPages(WireStruct, frozen=True, tag=True):
    """Set a run of a sequence's page table, from entry `at` on."""

    sequence: int
    at: int
    pages: list[Stamp]


class CloseSequence(WireStruct, frozen=True, tag=True):
    sequence: int


class PublishAnchor(WireStruct, frozen=True, tag=True):
    """Turn a captured state into an anchor, which nothing may write again. If anchors have a pool
    of their own, the state is narrowed into a slot of that, and its old slot is spoilt."""

    rid: str
    slot: Stamp
    anchor: Stamp


class DropBlock(WireStruct, frozen=True, tag=True):
    """Forget an evicted anchor, or refused bytes."""

    pool: Pool
    stamp: Stamp


class ExportBlocks(WireStruct, frozen=True, tag=True):
    """Copy full pages or anchors, in whichever layout each lies, to staging for the store."""

    ticket: int
    pool: Pool
    stamps: list[Stamp]


class LoadPrefetch(WireStruct, frozen=True, tag=True):
    """Fill blank pages with the last ones of a parcel, and a blank slot with its anchor, in the
    running layout. That uses the parcel up."""

    ticket: int
    pages: list[Stamp]
    anchor: Stamp | None


class ScoreTokens(WireStruct, frozen=True, tag=True):
    """Run the next piece of a prompt through the sparse prefill's draft model. The piece at 0
    begins a prompt, in place of any other, and the one that reaches `length` is answered."""

    start: int
    tokens: list[int]
    length: int  # of the prompt


class SkipTokens(WireStruct, frozen=True, tag=True):
    """Make a sequence sparse. Each gap is a cache row, and the positions left out before it."""

    sequence: int
    gaps: list[tuple[int, int]]


class AddDrafts(WireStruct, frozen=True, tag=True):
    """Extend a sequence's row of one token in this plan.

    `drafts` run after that token, inside its page, and the row samples on for as long as it
    agrees with them. It then counts for nothing until an `AcceptDrafts`. Afterwards the draft head
    proposes so many tokens, in cache rows that the sequence holds and has not filled.
    """

    sequence: int
    drafts: list[int]
    propose: int
    masks: list[bytes] = []  # under a grammar, for the token after each draft


class FutureToken(WireStruct, frozen=True, array_like=False):
    """Stands for the token that a step still in flight samples for the same sequence."""

    step: int


class StateCapture(WireStruct, frozen=True):
    """Copy the state into a slot when the sequence reaches `position`."""

    position: int
    slot: Stamp


class AcceptedRow(WireStruct, frozen=True):
    sequence: int
    count: int  # of its row's tokens, the certain one included
    captures: tuple[StateCapture, ...]


class AcceptDrafts(WireStruct, frozen=True, tag=True):
    """Settle the rows with drafts of one step, before anything else names their bytes."""

    rows: list[AcceptedRow]


class Row(WireStruct, frozen=True):
    """Tokens to append to a sequence. `start` and `digest` stamp its last page and its slot."""

    sequence: int
    start: int
    digest: int
    tokens: list[int] | FutureToken
    output_index: int | None  # which token of the reply to sample; None in the middle of a prompt
    captures: tuple[StateCapture, ...] = ()
    targets: tuple[int, ...] = ()  # the prompt's tokens after the first of `tokens`, to be scored
    mask: bytes | None = None  # of the tokens that its grammar allows; see `MaskReply`


class Forward(WireStruct, frozen=True, tag=True):
    rows: list[Row]


Operation = (
    Flip
    | Move
    | OpenSequence
    | SetPages
    | CloseSequence
    | PublishAnchor
    | DropBlock
    | ExportBlocks
    | LoadPrefetch
    | Forward
) | (AddDrafts | AcceptDrafts | ScoreTokens | SkipTokens)


class StepPlan(WireStruct, frozen=True, tag=True):
    step: int
    operations: list[Operation]  # in order; a Forward, if any, is the last


class Sample(WireStruct, frozen=True):
    """What one row produced. Logprobs are the model's own, before temperature and filters."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[list[tuple[int, float]]] | None = (
        None  # per token: (id, logprob), best first
    )
    error: str | None = None  # why the request cannot go on, such as that no token is allowed

    def first(self, count: int) -> "Sample":
        top = self.top_logprobs and self.top_logprobs[:count]
        return Sample(self.tokens[:count], self.logprobs[:count], top, self.error)


RefusalReason = Literal[
    "missing", "generation", "layout", "position", "tokens", "immutable", "checksum", "sparse"
]


class Refusal(WireStruct, frozen=True):
    """A rank's ledger disagrees with a stamp."""

    pool: Pool
    index: int
    generation: int
    reason: RefusalReason
    sequence: int | None  # the reader, if the operation had one


class StepResult(WireStruct, frozen=True, tag=True):
    """One rank's verdict on a step."""

    step: int
    rank: int
    refusals: list[Refusal]
    samples: list[Sample] = []  # per sampling row, from the first rank of the last stage only
    move_seconds: float = 0.0  # with any refill of weights that the step could not hide
    seconds: float = 0.0  # of the forward pass, without the wait for the stage before
    refilled_bytes: int = 0
    prompt_logprobs: list[Sample] = []  # per row with targets, from the same rank as `samples`
    proposals: list[list[int]] = []  # per row that was to propose, likewise
    relevance: list[float] = []  # per token of a prompt whose last piece was skimmed; from rank 0
    # The sequence and end position of each page filled, or state captured, that holds Inf or NaN.
    not_finite: list[tuple[int, int]] = []
