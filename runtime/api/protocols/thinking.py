"""Whether and how hard a chat asks the model to reason, in any API's spelling."""

from typing import Any, Protocol

from msgspec import Struct

from runtime.api.chat.effort import Effort


class ReasoningOptions(Struct, frozen=True):
    """The `reasoning` object of the Responses API, and of OpenRouter's chat."""

    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = None  # only turns reasoning on


class Thinking(Struct, frozen=True):
    """Anthropic's `thinking` object, which turns reasoning on or off."""

    type: str = ""
    budget_tokens: Any = None  # only turns reasoning on

    @property
    def enabled(self) -> bool | None:
        return self.type != "disabled" if self.type or self.budget_tokens else None


class ThinkingFields(Protocol):
    """The fields about reasoning, which all three chat APIs take."""

    @property
    def enable_thinking(self) -> bool | Effort | None: ...
    @property
    def thinking(self) -> Thinking | bool | None: ...
    @property
    def reasoning(self) -> ReasoningOptions | bool | Effort | None: ...
    @property
    def reasoning_effort(self) -> Effort | None: ...


def thinking_variables(body: ThinkingFields, effort: Effort | None = None) -> dict[str, Any]:
    """Return the template's variables. `effort` wins over the body's; a switch wins over both."""
    reasoning, thinking, switch = body.reasoning, body.thinking, body.enable_thinking
    if isinstance(reasoning, str):
        reasoning = ReasoningOptions(effort=reasoning)
    elif not isinstance(reasoning, ReasoningOptions):
        reasoning = ReasoningOptions(enabled=reasoning)
    level = switch if isinstance(switch, str) else None  # as in Ollama's `think`
    effort = effort or body.reasoning_effort or reasoning.effort or level
    switches = (
        switch,
        thinking.enabled if isinstance(thinking, Thinking) else thinking,
        reasoning.enabled,
        None if effort is None else effort != "none",
        None if reasoning.max_tokens is None else reasoning.max_tokens != 0,
    )
    enabled = next((each for each in switches if isinstance(each, bool)), None)
    variables = {"enable_thinking": enabled, "reasoning_effort": effort}
    return {name: value for name, value in variables.items() if value is not None}
