import json
import random
from functools import cache
from types import SimpleNamespace

import pytest

from devtools.models.chat_templates import END, TEMPLATES, backend_for, byte_backend
from devtools.models.random_reply import random_reply
from runtime.api.chat.dialect import ChatDialect
from runtime.api.chat.events import Arguments, CallEnd, CallStart, Text, joined
from runtime.api.chat.reply_grammar import ReplyGrammar
from runtime.api.chat.reply_parser import ReplyParser
from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.chat.tools import Tool, ToolChoice, ToolSet
from runtime.grammar import load_vocabulary, matcher_error, new_matcher


class Family:
    """One of the test templates, with the parser and the grammars that the server would use."""

    def __init__(self, folder, form, tokens):
        template = TEMPLATES[form]
        backend = backend_for(template, [END, "<|python_tag|>"]) if tokens else byte_backend([END])
        backend.save(str(folder / "tokenizer.json"))
        self.vocabulary = load_vocabulary(folder, backend.get_vocab_size())
        self.tokenizer = Tokenizer(json.loads(backend.to_str()), template, {}, [])
        flags = SimpleNamespace(tool_call_parser="auto", reasoning_parser="none")
        self.dialect = ChatDialect.of(self.tokenizer, flags)

    def written(self, *calls):
        """The reply that the template writes for calls, each a name and its arguments."""
        listed = [
            {"id": "c", "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, arguments in calls
        ]
        message = {"role": "assistant", "content": "", "tool_calls": listed}
        messages, _ = self.tokenizer.tool_habits.adapted([message], {})
        text = self.tokenizer.template.render(messages, {"add_generation_prompt": False})
        turns = text.removesuffix(END).split(END)
        return "; ".join(each.removeprefix("<|turn|>assistant\n") for each in turns)

    def offering(self, schemas, mode="auto", strict=False, constraint=None, parallel=True):
        tools = [Tool(name, None, each, strict, "tools[0]") for name, each in schemas.items()]
        return Offer(self, ToolSet(tuple(tools), ToolChoice(mode, None, parallel)), constraint)


class Offer:
    def __init__(self, family, tool_set, constraint):
        self.family, self.tool_set, self.constraint = family, tool_set, constraint
        self.form = family.dialect.calls(tool_set)
        self.rng = random.Random(0)
        self.grammar = None
        if constraint or not tool_set.free:
            builder = ReplyGrammar(family.dialect.tag_tokens, "tools")
            self.grammar = builder.build("never", self.form, tool_set, constraint)

    def events(self, text, cut=False):
        """Parse a reply in one piece, by characters and at random cuts, which must all agree."""
        cuts = sorted(self.rng.choices(range(len(text) + 1), k=6))
        results = []
        for edges in ([], range(len(text) + 1), cuts):
            parallel = self.tool_set.choice.parallel
            parser = ReplyParser("never", self.form, bool(self.constraint), parallel)
            *pieces, last = [text[a:b] for a, b in zip([0, *edges], [*edges, None], strict=True)]
            events = [each for piece in pieces for each in parser.feed(piece)]
            results.append(joined(events + parser.finish(last, cut)))
        assert results[0] == results[1] == results[2], text
        return results[0]

    def read(self, text, cut=False):
        """A reply's text and its whole calls. No other call's arguments may be complete."""
        said, calls = "", []
        for event in self.events(text, cut):
            if isinstance(event, Text):
                said += event.text
            elif isinstance(event, CallStart):
                name, arguments = event.name, ""
            elif isinstance(event, Arguments):
                arguments += event.text
            elif event == CallEnd(whole=True):
                calls.append((name, json.loads(arguments)))
            else:
                with pytest.raises(json.JSONDecodeError):
                    json.loads(arguments)
        return said, calls

    def matcher(self):
        matcher = new_matcher(self.grammar, self.family.vocabulary)
        matcher.compute_bitmask()
        assert matcher_error(matcher) is None
        return matcher

    def allows(self, text):
        matcher = self.matcher()
        tokens = self.family.tokenizer.encode(text, 1 << 20)
        return matcher.consume_tokens(tokens) and matcher.is_accepting()

    def random_reply(self, phrases):
        """A reply that a model without any sense could write under the grammar."""
        steps = [self.family.tokenizer.encode(each, 1 << 20) for each in phrases]
        end = self.family.vocabulary.eos_token
        tokens = random_reply(self.matcher(), steps, end, self.rng, stop=0.2)
        return self.family.tokenizer.decode(tokens, False)


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """By its template's name. Its markup is `tokens`, or plain text."""
    return cache(lambda form, tokens=True: Family(tmp_path_factory.mktemp("family"), form, tokens))
