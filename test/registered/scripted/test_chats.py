"""Conversations on a hybrid, rendered and given their boundaries by the front end's tokenizer."""

import json

import pytest

from devtools.scripted.engine import scripted
from runtime.api.chat.tokenizer import Tokenizer

PAGE = 16
REPLY_TOKENS, ANSWER_TOKENS = 30, 12  # of a reasoning model's reply, the last ones are its answer

# The prompt opens a block of reasoning, which no later turn shows.
DROPS_REASONING = (
    "{% for turn in messages %}"
    "<|im_start|>{{ turn.role }}\n{{ turn.content.split('</think>')[-1] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)

# A random model's bytes are no valid text, so the history has this where a reply's ids belong.
HOLE = "\x01"


class Chat:
    def __init__(self, model, system_tokens, drops_reasoning=False):
        own = (model / "chat_template.jinja").read_text()
        definition = json.loads((model / "tokenizer.json").read_text())
        self.tokenizer = Tokenizer(definition, DROPS_REASONING if drops_reasoning else own, {}, [])
        self.drops_reasoning = drops_reasoning
        rules = "".join(f"Rule {n}: quote part {n * 37 % 101} exactly. " for n in range(50))
        self.messages = [{"role": "system", "content": rules[:system_tokens]}]
        self.shown = []  # what the history shows of each reply

    def render(self, **variables):
        [hole] = self.tokenizer.encode(HOLE, 1)
        shown = iter(self.shown)
        ids = self.tokenizer.encode_chat(self.messages, variables, 4096)
        return [each for token in ids for each in (next(shown) if token == hole else [token])]

    def ask(self, engine, question):
        self.messages.append({"role": "user", "content": question})
        prompt = self.render()
        boundaries = self.tokenizer.boundaries(prompt)
        request = yield from engine.answer(prompt, REPLY_TOKENS, boundaries=boundaries)
        thought = "Let me see.</think>" if self.drops_reasoning else ""
        self.messages.append({"role": "assistant", "content": thought + HOLE})
        self.shown.append(request.tokens[-ANSWER_TOKENS if self.drops_reasoning else 0 :])
        return request

    def length(self, messages):
        """In tokens, of the first so many messages."""
        everything, self.messages = self.messages, self.messages[:messages]
        length = len(self.render(add_generation_prompt=False))
        self.messages = everything
        return length


def question(turn):
    return f"What does rule {turn * 7} say{', and why' * (turn % 4)}?"


@scripted
def test_chats_that_share_a_system_prompt_hit_from_the_second(engine, hybrid):
    first, second = Chat(hybrid, 100), Chat(hybrid, 100)
    yield from first.ask(engine, "Which rule matters most, and which one least?")
    request = yield from second.ask(engine, "How many rules are there?")
    assert request.cached_tokens == second.length(1) // PAGE * PAGE == 96


@pytest.mark.parametrize("drops_reasoning", [False, True], ids=["keeps", "drops_reasoning"])
@scripted
def test_a_later_turn_computes_what_is_new_and_at_most_a_page(engine, hybrid, drops_reasoning):
    engine.configure(chunk_size=256, slots=12)
    chat = Chat(hybrid, 1000, drops_reasoning)
    last = yield from chat.ask(engine, question(0))
    for turn in range(1, 10):
        request = yield from chat.ask(engine, question(turn))
        prompt = request.submit.prompt
        assert (prompt[: len(last.text)] != last.text) == drops_reasoning

        # The last reply as the history shows it, with the opening of its message.
        reply_start = chat.length(2 * turn)
        new_start = chat.length(2 * turn + 1) - len(chat.tokenizer.encode("<|im_end|>\n", 2))
        new, rewritten = len(prompt) - new_start, (new_start - reply_start) * drops_reasoning
        print(f"turn {turn + 1}: {len(prompt)=} {new=} {rewritten=} computed={request.prefilled}")
        assert request.prefilled <= new + rewritten + PAGE
        last = request
    assert engine.stats.epoch == 19
    assert engine.stats.evictions["state"]


@pytest.mark.parametrize("drops_reasoning", [False, True], ids=["keeps", "drops_reasoning"])
@scripted
def test_an_edit_resumes_at_the_edited_turn(engine, hybrid, drops_reasoning):
    engine.configure(chunk_size=256)
    chat = Chat(hybrid, 100, drops_reasoning)
    for turn in range(4):
        yield from chat.ask(engine, question(turn))

    del chat.messages[5:]  # from the third question on
    edited = yield from chat.ask(engine, "Forget that, and list the rules.")
    assert edited.cached_tokens >= chat.length(5) // PAGE * PAGE
