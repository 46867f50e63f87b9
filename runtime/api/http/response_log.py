import logging
import re
from collections import defaultdict
from collections.abc import Iterable

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from runtime.api.errors import ApiError
from runtime.observability.log_limit import LogLimit
from runtime.observability.metrics import Metrics

logger = logging.getLogger(__name__)

UNKNOWN_ROUTE = "other"
_CLIENT_LEFT = 499
_MAX_CAUSE_LENGTH = 300
# An error's message quotes a request, or what a library said of it, only after one of these.
_QUOTATION = re.compile(r"""\ \( | \ ['"] | :\s | \n""", re.VERBOSE)
_FIELD_PATH = re.compile(r"[\w.\[\]-]+", re.ASCII)


class ResponseLog:
    """ASGI middleware that counts every response, and logs why requests are rejected.

    Whatever ends a request with an error puts it in `scope["flipserve.error"]`. A request is known
    by its route's template and never by its URL, which a client chooses.
    """

    def __init__(self, app: ASGIApp, routes: Iterable[Route], metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics
        self._patterns = {route.path_format: route.path_regex for route in routes}
        # By status, so that a flood of bad requests cannot hide a failure of the server.
        self._limits: defaultdict[int, LogLimit] = defaultdict(LogLimit)
        metrics.declare_routes([*self._patterns, UNKNOWN_ROUTE])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        matches = (name for name, pattern in self._patterns.items() if pattern.match(scope["path"]))
        route = next(matches, UNKNOWN_ROUTE)

        async def count_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.count_response(route, message["status"])
            await send(message)

        try:
            await self._app(scope, receive, count_and_send)
        finally:
            if (error := scope.get("flipserve.error")) and error.status != _CLIENT_LEFT:
                self._log(route, error)

    def _log(self, route: str, error: ApiError) -> None:
        cause = _cause(error)
        kind = route, re.sub(r"\d[\d,.]*", "", cause)
        if (note := self._limits[error.status].admit(kind)) is not None:
            logger.warning("answered %d on %s: %s%s", error.status, route, cause, note)


def _cause(error: ApiError) -> str:
    """Return the error's message as one line, without any of the request's text."""
    cause = str(error)
    if error.param and not _FIELD_PATH.fullmatch(error.param):  # a key that the client made up
        cause = cause.replace(error.param, "a field")
    if error.status not in (401, 403, 503):  # which tell nothing of a request's body
        cause = _QUOTATION.split(cause, maxsplit=1)[0]
    return cause[:_MAX_CAUSE_LENGTH].encode("unicode_escape").decode()
