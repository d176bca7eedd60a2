"""Chooses a replica for a request, from their loads and a guess at what each has in its prefix cache."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import accumulate, batched, takewhile

from jaxserve.engine.requests.request import Request
from jaxserve.protocol.messages import CoreInfo
from jaxserve.protocol.prompt_parts import keys_of

_DECODE_TOKENS = 128
"""What a request is taken to cost beside its prefill, so that a short prefix never outweighs much load."""
_MOST_IMBALANCE = 1.5


class Router:
    def __init__(self, num_replicas: int, info: CoreInfo, *, prefix_caching: bool) -> None:
        self._info, self._prefix_caching = info, prefix_caching
        self._sent: list[OrderedDict[int, None]] = [OrderedDict() for _ in range(num_replicas)]
        """For each replica, the pages of the prompts that it was sent, least recent first. No more than it can hold."""
        self._pages_written = [0] * num_replicas

    def choose(self, request: Request, loads: Mapping[int, int]) -> int:
        """`loads` has the unfinished sequences of each replica that may be chosen."""
        keys, info = self._keys(request), self._info
        # No prefix is worth waiting for a slot while another replica has much less to do.
        most = max(info.max_num_seqs - 1, _MOST_IMBALANCE * min(loads.values()))
        hits = {n: len(list(takewhile(self._sent[n].__contains__, keys))) for n in loads if loads[n] <= most}

        def cost(number: int) -> tuple[int, int]:
            work = len(request.prompt_token_ids) - hits[number] * info.page_size + _DECODE_TOKENS
            return work * (loads[number] + 1), self._pages_written[number]

        chosen = min(hits, key=cost)
        self._pages_written[chosen] += len(keys) - hits[chosen] + 1
        sent = self._sent[chosen]
        for key in reversed(keys):  # As in the pool, the end of a prefix is evicted before its start.
            sent[key] = None
            sent.move_to_end(key)
        while len(sent) > info.num_pages:
            sent.popitem(last=False)
        return chosen

    def forget(self, number: int) -> None:
        self._sent[number].clear()

    def _keys(self, request: Request) -> list[int]:
        """Like the prefix cache's, each names a full page, all before it, the adapter and the salt."""
        if not self._prefix_caching:
            return []
        prompt, page_size = keys_of(request.parts), self._info.page_size
        pages = batched(prompt[: len(prompt) - len(prompt) % page_size], page_size)
        scope = hash(request.sampling.cache_scope)
        return list(accumulate(pages, lambda key, page: hash((key, page)), initial=scope))[1:]
