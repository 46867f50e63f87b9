"""Opens the tiers that the flags name. A new back end is a `StorageBackend`, listed in
`_SCHEMES`."""

import os
import re
from collections.abc import Callable

from runtime.errors import BootError
from runtime.hicache.tiers.directory import DirectoryBackend
from runtime.hicache.tiers.host import HostBackend
from runtime.hicache.tiers.interface import EntryChain, StorageBackend
from runtime.hicache.tiers.tier import Tier
from runtime.redaction import redact_value


def _redis(url: str, cap: int) -> StorageBackend:
    try:
        from runtime.hicache.tiers.redis import RedisBackend
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "redis":
            raise
        raise BootError(
            "a page store in Redis needs the redis package; run pip install 'flipserve[redis]'"
        ) from None
    return RedisBackend(url, cap)


# Each takes the URL and the cap. A location without a scheme is a directory.
_SCHEMES: dict[str, Callable[[str, int], StorageBackend]] = {
    "redis": _redis,
    "rediss": _redis,
    "unix": _redis,
}


def open_host(cap: int) -> Tier:
    return Tier("host memory", HostBackend(cap), cap)


def open_storage(location: str, cap: int) -> Tier:
    """Open the storage tier, and cut it down to the cap. A location that can never work raises
    BootError; one that is only down, full or read-only is warned of, and tried again."""
    tier = Tier(redact_location(location), storage_backend(location, cap), cap)
    tier.touch(EntryChain([]))
    return tier


def storage_backend(location: str, cap: int) -> StorageBackend:
    """Make a location's back end. It neither connects nor writes, so it also checks flags early."""
    scheme = re.match(r"([A-Za-z][\w+.-]*)://", location)
    if scheme is None:
        if redact_value(location) != location:  # or a directory would be named after the password
            raise BootError(
                f"{redact_value(location)} looks like a server; begin it with redis://, "
                "without quotes or spaces"
            )
        if re.fullmatch(r"[\w.-]+:\d+(/\d*)?", location):
            raise BootError(
                f"{location} looks like a server; write redis://{location}, "
                f"or ./{location} for a directory of that name"
            )
        path = os.path.expanduser(location)
        if os.path.exists(path) and not os.path.isdir(path):
            raise BootError(f"{location} is a file; give the page store a directory")
        return DirectoryBackend(location, cap)
    if scheme[1] not in _SCHEMES:
        *others, last = (f"{name}://" for name in _SCHEMES)
        raise BootError(
            f"a page store cannot be at {scheme[0]}; give a directory, or a URL that starts with "
            f"{', '.join(others)} or {last}"
        )
    return _SCHEMES[scheme[1]](location, cap)


def redact_location(location: str) -> str:
    """Hide a URL's password, which may be before its host or in its query."""
    if "://" not in location:
        return location
    scheme, _, rest = location.partition("://")
    if re.search(r"\?.*@", rest):  # either mark may be part of a password
        return f"{scheme}://***"
    return f"{scheme}://{re.split('[?#]', rest.rpartition('@')[2])[0]}"
