"""The error that a user can put right."""

from runtime.redaction import redact


class BootError(Exception):
    """A fault that the user can put right, in one line that names the cause and the remedy.
    Credentials in a URL that it quotes are hidden."""

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))
