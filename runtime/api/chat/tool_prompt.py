"""Tools, calls and results in the Hermes form, for a chat template that would leave them out."""

from typing import Any

from runtime.api.chat.template import CALL, CALL_END, Message, to_json

_INSTRUCTIONS = """You can call these functions, each described on one line:
<tools>
{tools}
</tools>

To call one, write its name and its arguments as JSON between these tags:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
The result will come back between <tool_response> tags."""


def with_hermes_tools(messages: list[Message], tools: list[Any] | None) -> list[Message]:
    """Rewrite a chat with tools so that it has only text, from system, user and assistant."""
    turns: list[tuple[Message, list[str]]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        if message["role"] != "tool":
            functions = [call["function"] for call in message.get("tool_calls", ())]
            calls = [f"{CALL}\n{to_json(each)}\n{CALL_END}" for each in functions]
            plain = {key: value for key, value in message.items() if key != "tool_calls"}
            turns.append((plain, [message["content"], *calls]))
            continue
        if before is None or before["role"] != "tool":
            turns.append(({"role": "user"}, []))
        turns[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
    result = [turn | {"content": "\n".join(filter(None, parts))} for turn, parts in turns]
    if not tools:
        return result
    text = _INSTRUCTIONS.format(tools="\n".join(map(to_json, tools)))
    if result[0]["role"] == "system":
        text = f"{result.pop(0)['content']}\n\n{text}"
    return [{"role": "system", "content": text}, *result]
