"""allowed_token_ids and bad_words, as masks. Token t is bit t % 32 of word t // 32."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jaxserve.protocol.messages import Sampling
from jaxserve.runtime.scheduling.plan import mask_words


class TokenRules:
    def __init__(self, sampling: Sampling, vocab_size: int) -> None:
        is_allowed = np.zeros(32 * mask_words(vocab_size), bool)
        is_allowed[np.frombuffer(sampling.allowed_ids, np.int32) if sampling.allowed_ids else slice(vocab_size)] = True
        self._endings: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)
        """By all of a bad word but its last token."""
        for *start, last in sampling.bad_words:
            if start:
                self._endings[tuple(start)].append(last)
            else:
                is_allowed[last] = False
        self._ever_allowed = np.packbits(is_allowed, bitorder="little").view(np.uint32)
        self._lengths = {len(start) for start in self._endings}
        self.memory = max(self._lengths, default=0)
        """How many of the output's last tokens bear on the next."""

    def apply(self, mask: np.ndarray, recent: Sequence[int]) -> None:
        """Take from a mask the tokens that may not follow an output that ends with `recent`."""
        mask &= self._ever_allowed
        for length in self._lengths:
            for token in self._endings.get(tuple(recent[-length:]), ()):
                mask[token >> 5] &= ~np.uint32(1 << (token & 31))
