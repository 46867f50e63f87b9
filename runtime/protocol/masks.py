"""What is asked of the mask server, and what it answers."""

from typing import Literal

from runtime.protocol.plan import WireStruct


class GrammarSpec(WireStruct, frozen=True):
    """The grammar that one reply must match, with its limits."""

    text: str  # llguidance's
    call: int  # the replies of one call share a process, and its bounds
    seconds: float  # of processor time, for compiling it and for each mask
    stop_tokens: tuple[int, ...] = ()
    min_tokens: int = 0


class MaskRequest(WireStruct, frozen=True, tag=True):
    """Asks which tokens may come next in a reply. It gets one `MaskReply`, unless released."""

    key: int
    grammar: GrammarSpec | None  # in a key's first request only
    tokens: list[int]  # that the reply has gained since its last request
    drafts: list[int]


class MaskRelease(WireStruct, frozen=True, tag=True):
    """Tells the mask server to forget a reply, and drop any work on it."""

    key: int


ToMaskServer = MaskRequest | MaskRelease


class MaskFailure(WireStruct, frozen=True):
    """Why the mask server could not compute a mask."""

    kind: Literal["grammar", "time", "tokenizer"]
    cause: str


class MaskReply(WireStruct, frozen=True):
    """The mask server's answer: zlib-compressed bitmasks, token t at bit t % 8 of byte t // 8."""

    key: int
    masks: list[bytes]  # for the next token, and then after each leading draft that may be drawn
    failure: MaskFailure | None = None
    seconds: float = 0.0  # since the server got the request
