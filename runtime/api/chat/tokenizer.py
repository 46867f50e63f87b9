import json
from collections.abc import Iterable
from functools import cache, partial
from itertools import takewhile
from pathlib import Path
from typing import Any

import jinja2

from runtime.api.chat import gemma_calls, token_escape
from runtime.api.chat.effort import EffortLevels
from runtime.api.chat.template import TAGS, ChatTemplate, Message
from runtime.api.chat.tool_habits import ToolHabits
from runtime.api.chat.turns import TurnRules
from runtime.api.errors import ApiError
from runtime.api.job_thread import stop_if_abandoned
from runtime.errors import BootError
from runtime.tokenizer_export import ExportedTokenizer, export_tokenizer
from runtime.tokenizer_export.spelling import byte_level, fallback_byte
from runtime.tokenizer_export.tekken_template import TEKKEN, TEKKEN_VERSIONS

RECENT_BOUNDARIES = 4
# Tokenizing takes about 80 bytes of memory for each character. Prose and code have 3 to 5 a token.
MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN = 2 << 20, 8

_FIRST_WORDS = "\ufdd0first\ufdef"
_UNTRUSTED_VARIABLES = ("tools", "documents")
_SLICE = 1 << 15  # characters


class TooManyTokens(Exception):
    """A text is so long that it was not tokenized. The message completes "the text has"."""


class Tokenizer:
    """Turns text and chats into token ids, and token ids into bytes. Any thread may use it."""

    def __init__(
        self,
        definition: dict[str, Any],
        template: str | None,
        named_tokens: dict[str, Any],
        stop_tokens: Iterable[int],
        needs_bos: bool = False,
    ) -> None:
        """`definition` has the form of `tokenizer.json`. With `needs_bos`, a text that takes
        special tokens begins with `bos_token`, whether or not that file adds it."""
        added = definition["added_tokens"]
        # Some checkpoints do not mark their turn markers as special; the template gives them away.
        control = {
            token["id"]: token["content"]
            for token in added
            if token["special"]
            or token["content"] in TAGS
            or (token["content"].strip() and token["content"] in (template or ""))
        }
        self.stop_tokens = frozenset(stop_tokens)
        self.special_tokens = {token["content"]: token["id"] for token in added if token["special"]}
        self.added_tokens = {token["content"]: token["id"] for token in added}
        self._bos = self.added_tokens.get(named_tokens.get("bos_token")) if needs_bos else None
        self.special_ids = frozenset(self.special_tokens.values())
        self._backend = token_escape.escaping_tokenizer(definition, control)
        self._control_start = token_escape.first_characters(control.values())
        self._marker_start = token_escape.first_characters(set(control.values()) - set(TAGS))
        self.byte_level = '"ByteLevel"' in json.dumps(definition["decoder"])
        self._byte_fallback = '"ByteFallback"' in json.dumps(definition["decoder"])
        # Gemma's runs of spaces are added tokens, in SentencePiece's spelling.
        literal = (token for token in added if self.byte_level or "▁" not in token["content"])
        self._bytes = {token["id"]: token["content"].encode() for token in literal}
        self.token_name = cache(self._name)
        self.template = ChatTemplate(template, named_tokens) if template else None
        if self.template and template:
            self._turns = TurnRules(self.template)
            self._efforts = EffortLevels(self.template, template)
        self.tool_habits = ToolHabits(self.template)
        if self.tool_habits.form == "gemma4" and gemma_calls.RESULT in self.added_tokens:
            # Without its generation config, the model would go on to make up the results.
            self.stop_tokens |= {self.added_tokens[gemma_calls.RESULT]}
        self._closers = self._find_closers(control)

    @classmethod
    def load(
        cls, folder: Path, template: str | None = None, config: dict[str, Any] | None = None
    ) -> "Tokenizer":
        """Load a checkpoint's tokenizer, with the chat template at the path `template` if given,
        and with `config` in place of its config.json, which may name stop tokens.

        A first load waits for another process, so a thread can overlap it with the boot.
        """
        built_in = template == TEKKEN and not Path(TEKKEN).is_file()
        source = None if template is None or built_in else _read_template(template)
        remedy = "copy the checkpoint's tokenizer files there"
        try:
            exported = export_tokenizer(folder)
        except ValueError as error:
            raise BootError(f"cannot load the tokenizer in {folder} ({error}); {remedy}") from None
        definition = json.loads(exported.definition)
        # Without its files, transformers makes a tokenizer of nothing but special tokens.
        if len(definition["model"]["vocab"]) <= len(definition["added_tokens"]):
            raise BootError(f"{folder} holds no tokenizer vocabulary; {remedy}")
        stop_tokens, needs_bos = _configured_tokens(folder, config)
        if exported.eos is not None:
            stop_tokens.add(exported.eos)
        if built_in and not (source := exported.tekken_template):
            raise BootError(
                f"--chat-template {TEKKEN}, or --tokenizer-mode mistral, needs a tekken.json of "
                f"version {' or '.join(TEKKEN_VERSIONS)}, which {folder} lacks; leave the flag out"
            )
        try:
            source = source or own_template(folder, exported)
            return cls(definition, source, exported.named_tokens, stop_tokens, needs_bos)
        except jinja2.TemplateSyntaxError as error:
            raise BootError(
                f"the chat template in {template or folder} is broken at line {error.lineno} "
                f"({error.message}); correct it"
            ) from None

    def encode(self, text: str, limit: int, add_special_tokens: bool = True) -> list[int]:
        """Tokenize a text. One far over `limit` raises `TooManyTokens`, to bound time and RAM."""
        if len(text) > (longest := max(MAX_CHARACTERS, MAX_CHARACTERS_PER_TOKEN * limit)):
            raise TooManyTokens(f"more than {longest:,} characters")
        if len(text) > max(2 * _SLICE, limit // 2):
            count = 0
            for start in range(0, len(text), _SLICE):
                count += len(self._encode(text[start : start + _SLICE], False))
                if count > limit + (start + _SLICE) // 256:  # a cut adds far fewer than 128 tokens
                    raise TooManyTokens(f"more than {limit:,} tokens")
        tokens = self._encode(text, add_special_tokens)
        if add_special_tokens and self._bos is not None and tokens[:1] != [self._bos]:
            tokens.insert(0, self._bos)
        return tokens

    def encode_chat(
        self, messages: list[Message], variables: dict[str, Any], limit: int
    ) -> list[int]:
        return self.encode(self.render_chat(messages, variables), limit, add_special_tokens=False)

    def render_chat(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Apply the chat template, and escape the control tokens that a client may not set."""
        if self.template is None:
            raise ApiError(
                "this model has no chat template; send a prompt instead of messages", "messages"
            )
        stop_if_abandoned()
        try:
            messages = [self._escape(each) for each in self._turns.arranged(messages)]
            variables = self._efforts.applied(variables) | {
                name: token_escape.escape(variables[name], self._control_start)
                for name in _UNTRUSTED_VARIABLES
                if name in variables
            }
            messages, variables = self.tool_habits.adapted(messages, variables)
            render = partial(self._turns.render, variables=variables)
            if self.tool_habits.misplaces_text:
                return token_escape.restore(gemma_calls.with_text_in_place(render, messages))
            return token_escape.restore(render(messages))
        except Exception as error:  # a template is a program, and may raise anything
            cause = token_escape.restore(str(error)).replace(token_escape.MARK, "")[:300]
            raise ApiError(
                f"the chat template refuses these messages ({cause}); "
                "change them or chat_template_kwargs",
                "messages",
            ) from None

    def boundaries(self, chat: list[int]) -> tuple[int, ...]:
        """Return the positions at which the first message ends, and the last few.

        They are read from the ids, so a default system prompt or rewritten history is no
        special case. A message ends after its closing token and the white space that follows.
        """
        ends: list[int] = []
        for position in [at for at, token in enumerate(chat) if token in self._closers]:
            if ends and ends[-1] == position:
                ends.pop()
            end = position + 1
            while end < len(chat) and self.token_bytes(chat[end]).isspace():
                end += 1
            ends.append(end)
        return (*ends[:1], *ends[1:][-RECENT_BOUNDARIES:])

    def preamble(
        self, messages: list[Message], variables: dict[str, Any], chat: list[int]
    ) -> int | None:
        """Count a chat's tokens before the user's first words: the system prompts, given or
        default, and the tools. None if the template does not show that."""
        leading = takewhile(lambda each: each["role"] == "system", messages)
        trial = [*leading, {"role": "user", "content": _FIRST_WORDS}]
        try:
            text = self.render_chat(trial, variables | {"continue_final_message": False})
            before, found, _ = text.rpartition(_FIRST_WORDS)
            head = self.encode(before, len(chat), False)
        except (ApiError, TooManyTokens):
            return None
        # Its last token may merge with the words. Some templates put all this before the last turn.
        leads = head[:-1] == chat[: len(head[:-1])]
        return min(len(head), len(chat)) if found and leads else None

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return self._backend.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, token: int) -> bytes:
        """Return what a token adds to a text: maybe part of a character, or nothing if padding."""
        known = self._bytes.get(token)
        if known is None:
            known = self._bytes[token] = self._spell(token)
        return known

    def has_name(self, token: int) -> bool:
        """Whether the tokenizer knows a token. A model's vocabulary may be padded with others."""
        return self._backend.id_to_token(token) is not None

    def is_fallback_byte(self, token: int) -> bool:
        return self._byte_fallback and bool(fallback_byte(self._backend.id_to_token(token) or ""))

    def _name(self, token: int) -> str:
        """Name a token for logprobs. Names are keys there, so no two tokens share one."""
        data = self.token_bytes(token)
        try:
            return data.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        stop_if_abandoned()
        # Only the batch calls release the GIL.
        batch = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return batch[0].ids

    def _spell(self, token: int) -> bytes:
        name = self._backend.id_to_token(token)
        if name is None:
            return b""
        if self.byte_level and (data := byte_level(name)):
            return data
        if self._byte_fallback and (data := fallback_byte(name)):
            return data
        # Decoders strip the first token's leading space, so this one goes second.
        once = self.decode([token], False)
        return self.decode([token, token], False)[len(once) :].encode()

    def _escape(self, message: Message) -> Message:
        if message["role"] == "system":
            return message
        escaped: Message = token_escape.escape(message, self._control_start)
        if message["role"] == "assistant":
            # It may quote a user, so it cannot end a turn either. Its own tags stay tags.
            escaped["content"] = token_escape.escape(message["content"], self._marker_start)
        return escaped

    def _find_closers(self, control: dict[int, str]) -> frozenset[int]:
        """Find the tokens that close a message: the first control token after each one's text."""
        if self.template is None:
            return frozenset()
        mark = "Lorem"
        for roles in (("system", "user", "assistant", "user"), ("user", "assistant", "user")):
            text = self.template.trial([{"role": role, "content": mark} for role in roles])
            if not text:  # some templates have no system role
                continue
            gaps = [self._encode(gap, False) for gap in text.split(mark)[1:]]
            found = [[token for token in gap if token in control] for gap in gaps]
            return frozenset(tokens[0] for tokens in found if tokens)
        return frozenset()


def own_template(folder: Path, exported: ExportedTokenizer) -> str | None:
    """A checkpoint that has transformers' tokenizer but no template is a base model."""
    if exported.template or (folder / "tokenizer.json").is_file():
        return exported.template
    return exported.tekken_template


def _read_template(path: str) -> str:
    remedy = "give --chat-template the path of a Jinja file in UTF-8"
    try:
        source = Path(path).expanduser().read_text("utf-8-sig")  # which also turns CRLF into LF
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise BootError(
            f"cannot read the chat template {path[:200]!r} ({cause}); {remedy}"
        ) from None
    if not source.strip():
        raise BootError(f"the chat template {path} is empty; {remedy}")
    return source


def _configured_tokens(folder: Path, given: dict[str, Any] | None) -> tuple[set[int], bool]:
    """Return the stop tokens, and whether the model is a Gemma. One repeats itself without a BOS,
    which many of Gemma 4's tokenizers leave to the chat template."""
    tokens: set[int] = set()
    gemma = False
    for path in (folder / "generation_config.json", folder / "config.json"):
        if not path.exists():
            continue
        try:
            config = (
                given if given and path.name == "config.json" else json.loads(path.read_bytes())
            )
            for section in (config, config.get("text_config") or {}):
                gemma |= str(section.get("model_type")).startswith("gemma")
                if (eos := section.get("eos_token_id")) is not None:
                    tokens.update(map(int, eos if isinstance(eos, list) else [eos]))
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise BootError(f"cannot read eos_token_id from {path} ({error}); repair it") from None
    return tokens, gemma
