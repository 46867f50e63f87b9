"""The error that a user can put right."""

from runtime.redaction import redact


class BootError(Exception):
    """Stops the boot. Its message is one line that names the cause and the remedy.

    It may quote a URL, whose credentials are then hidden.
    """

    def __init__(self, message: str) -> None:
        super().__init__(redact(message))
