"""The bytes that a token's name stands for. A reply's text and its grammar must agree on them."""

import re

# Byte-level BPE names a visible Latin-1 byte by itself, and the others from U+0100 up.
_HIDDEN = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_TO_LATIN_1 = dict(enumerate(_HIDDEN, 0x100)) | dict.fromkeys(_HIDDEN, 0xFFFD)


def byte_level(name: str) -> bytes | None:
    """Decode a byte-level BPE name, or return None if a character is outside that alphabet."""
    try:
        return name.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:
        return None


def fallback_byte(name: str) -> bytes | None:
    """Decode a name such as `<0x0A>`, by which SentencePiece spells what it has no piece for."""
    return bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else None
