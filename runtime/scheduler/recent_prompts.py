from collections import OrderedDict
from itertools import islice

from runtime.mem_cache.digest import TokenChain
from runtime.scheduler.settings import SchedulerSettings

_SPANS = 128  # that the whole budget holds, at least; a prompt is remembered in whole spans


class RecentPrompts:
    """Counts the tokens of each prompt that would be hits only with the decode layout parked.

    It models, by digests alone, a cache of the whole budget that evicts the least recently used.
    The part of it that was used last is the cache beside both layouts. So the answer is the same
    whether the layout is parked now or not.
    """

    def __init__(self, settings: SchedulerSettings) -> None:
        self._span = max(1, settings.capacities["kv"] // _SPANS) * settings.page_size
        self._max_spans = settings.kv_tokens // self._span
        self._in_place = settings.tokens_in_place // self._span
        self._digests: OrderedDict[int, None] = OrderedDict()  # the latest first

    def add(self, chain: TokenChain) -> int:
        """Remember a prompt, and count those tokens of it."""
        digests = self._digests
        own = [chain.digest(end) for end in range(self._span, len(chain.tokens), self._span)]
        spans = len(set(islice(digests, self._in_place, None)).intersection(own))
        for digest in reversed(own):  # a prefix outlives its end
            digests[digest] = None
            digests.move_to_end(digest, last=False)
        while len(digests) > self._max_spans:
            digests.popitem()
        return spans * self._span
