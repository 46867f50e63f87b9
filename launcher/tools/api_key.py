"""A server's key, as people paste it."""

from runtime.errors import BootError


def bearer(flag: str, key: str | None) -> dict[str, str]:
    """The headers that send it."""
    if not key or not key.strip():
        return {}
    if not (key.isascii() and key.strip().isprintable()):
        raise BootError(f"{flag} has characters that a header cannot hold; copy it again")
    return {"Authorization": f"Bearer {key.strip()}"}
