"""Keeps web pages from using a server that only their visitor's browser can reach.

A page can have the browser send requests to any address, so `Origin` is checked. It can also point
its own DNS name at loopback and so become the server's own origin, so `Host` is checked too.
"""

from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit

from starlette.requests import Request

from runtime.api.errors import ApiError
from runtime.api.facts import ServerFacts

# Kubernetes and Prometheus name a pod by its address, even through a sidecar on loopback.
PROBE_PATHS = frozenset({"/health", "/health_generate", "/metrics"})

_LOOPBACK_NAMES = ("localhost", "*.localhost")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_MAX_QUOTED = 100


class OriginPolicy:
    """Rejects HTTP requests whose `Origin` or `Host` header is not allowed."""

    def __init__(self, facts: ServerFacts) -> None:
        self._origins = facts.allowed_origins
        self._hosts = (*_LOOPBACK_NAMES, *facts.allowed_hosts)

    def allows(self, origin: str | None) -> bool:
        """Say whether --allowed-origins covers this value of `Origin`."""
        return origin is not None and (origin in self._origins or "*" in self._origins)

    def check(self, http: Request) -> None:
        """Reject a foreign `Host` or `Origin`. Call it before a request is routed."""
        host, origin = http.headers.get("host"), http.headers.get("origin")
        if host and not self._serves(host, http.scope["path"]):
            raise ApiError(
                f"the host {host[:_MAX_QUOTED]} is not a name of this server; use localhost, or "
                "add the name to --allowed-hosts",
                status=403,
                code="host_not_allowed",
            )
        if origin is not None and not (self.allows(origin) or self._is_own(origin, http)):
            raise _origin_error(
                f"pages from {origin[:_MAX_QUOTED]} may not call this server; add that origin to "
                "--allowed-origins"
            )

    async def check_control(self, http: Request) -> None:
        """Also reject the requests of links and images, which have no `Origin`.

        This is for the routes that change the server. No page can read the reply to such a request.
        """
        if "origin" in http.headers:
            return
        if (site := http.headers.get("sec-fetch-site")) is not None:
            foreign = site not in ("same-origin", "none")
        else:  # browsers send that header only to HTTPS and localhost, and all claim to be Gecko
            foreign = http.method == "GET" and "Gecko" in http.headers.get("user-agent", "")
        if foreign:
            raise _origin_error(
                "a link or an image on a page may not change this server; send a POST"
            )

    def _serves(self, host: str, path: str) -> bool:
        name = _host_name(host)
        address = _address(name)
        # A connection to 0.0.0.0 goes to loopback.
        if address and (address.is_loopback or address.is_unspecified or path in PROBE_PATHS):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._hosts)

    def _is_own(self, origin: str, http: Request) -> bool:
        # The browser's own word holds even if a proxy has rewritten Host. No page can forge it.
        if (site := http.headers.get("sec-fetch-site")) is not None:
            return site == "same-origin"
        # The scheme is not compared, because a proxy may have taken TLS off.
        scheme, _, authority = origin.lower().partition("://")
        forwarded = http.headers.get("x-forwarded-host", "").partition(",")[0].strip()
        return scheme in _DEFAULT_PORTS and any(
            authority == host.lower().removesuffix(_DEFAULT_PORTS[scheme])
            for host in (http.headers.get("host"), forwarded)
            if host and self._serves(host, http.scope["path"])
        )


def _host_name(host: str) -> str:
    """Return the name in a `Host` header, in lower case, or "" if it is malformed."""
    with suppress(ValueError):
        if (parts := urlsplit(f"//{host}")).netloc == host and "@" not in host:
            _ = parts.port  # raises if it is no number
            return (parts.hostname or "").removesuffix(".")
    return ""


def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(name)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def _origin_error(message: str) -> ApiError:
    return ApiError(message, status=403, code="origin_not_allowed")
