"""Chat templates and the tokenizer, and the parsers of reasoning and tool calls."""
