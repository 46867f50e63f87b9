from collections.abc import Mapping

from runtime.api.chat.dialect import Thinking, ToolCallFormat
from runtime.api.chat.template import CALL, CALL_END, THINK, THINK_END
from runtime.api.chat.tools import ToolSet
from runtime.api.grammar.constraints import Constraint
from runtime.api.grammar.lark import ANY_TEXT, LarkRules, literal, without


class ReplyGrammar:
    """Builds the grammar of a chat reply: reasoning if allowed, then an answer or tool calls.

    Whatever it allows, `ReplyParser` reads as meant.
    """

    def __init__(self, tag_tokens: Mapping[str, int], field: str) -> None:
        self._tokens = tag_tokens
        self._rules = LarkRules(field)

    def build(
        self,
        thinking: Thinking,
        form: ToolCallFormat | None,
        tool_set: ToolSet,
        constraint: Constraint | None,
    ) -> str:
        """Return the grammar. `form` is None if no tool may be called."""
        rules = self._rules
        # Free text leaves an opening `<think>` to the rule for reasoning.
        free = f"({ANY_TEXT} & ~(/\\s*/ {literal(THINK)} {ANY_TEXT}))"
        free = ANY_TEXT if thinking == "never" else free
        answers = []
        if not tool_set.forced:
            text = rules.rule(constraint.rule) if constraint else rules.lexeme(without(CALL, free))
            answers.append(text)
        if form is not None:
            no_text = tool_set.forced or constraint
            opening = self._tag(CALL) if no_text else self._through(CALL, free)
            answers.append(f"{opening} {self._calls(form, tool_set)}")
        answer = rules.rule(" | ".join(answers))
        if thinking == "never":
            return rules.grammar(answer)
        reasoning = f'{self._through(THINK_END, ANY_TEXT)} "\\n\\n"'
        opener = self._tag(THINK)
        if thinking == "maybe":
            return rules.grammar(f"({opener} {reasoning})? {answer}")
        return rules.grammar(
            f"{opener + '?' if THINK in self._tokens else ''} {reasoning} {answer}"
        )

    def _calls(self, form: ToolCallFormat, tool_set: ToolSet) -> str:
        """Match the tool calls, from after the first opening tag."""
        each = [self._rules.rule(form.rule(tool, self._rules)) for tool in tool_set.callable]
        call = self._rules.rule(f'"\\n" ({" | ".join(each)}) "\\n" {self._tag(CALL_END)}')
        return f'{call} ("\\n" {self._tag(CALL)} {call})*' if tool_set.choice.parallel else call

    def _tag(self, tag: str) -> str:
        return f"<[{self._tokens[tag]}]>" if tag in self._tokens else literal(tag)

    def _through(self, tag: str, texts: str) -> str:
        """Match one of `texts`, and then the first occurrence of a tag."""
        if tag in self._tokens:
            return f"{self._rules.lexeme(without(tag, texts))}? {self._tag(tag)}"
        return self._rules.lexeme(f"{without(tag, texts)} {literal(tag)}")
