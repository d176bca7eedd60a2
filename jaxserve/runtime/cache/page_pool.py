"""Who holds which page, and the prefix cache that lets a full page outlive its sequence.

A page is in exactly one state:

    free ──allocate──▶ held by one or more sequences ──release──▶ free
                          ▲            │ release, if it was published
                        share          ▼
                          └──────── cached ──evicted, least recently used first──▶ allocate
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable


class PagePool:
    def __init__(self, num_pages: int, on_eviction: Callable[[int, bytes], None] = lambda page, digest: None) -> None:
        self.num_pages = num_pages
        self._on_eviction = on_eviction
        self._free = list(reversed(range(num_pages)))
        self._holders: dict[int, int] = {}
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self._holders)

    def allocate(self) -> int:
        if self._free:
            page = self._free.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            digest = self._digest_of.pop(page)
            del self._page_of[digest]
            self._on_eviction(page, digest)
        self._holders[page] = 1
        return page

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix is useless without its start, so its end is evicted first.
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digest_of:
                    self._cached[page] = None
                else:
                    self._free.append(page)

    def find(self, digest: bytes) -> int | None:
        """The page that was published under `digest`."""
        return self._page_of.get(digest)

    def __getitem__(self, digest: bytes) -> int:
        return self._page_of[digest]

    def touch(self, page: int) -> None:
        """Count a page as just used."""
        if page in self._cached:
            self._cached.move_to_end(page)

    def num_unheld(self, pages: list[int]) -> int:
        """By how much sharing `pages` would lower `num_available`."""
        return sum(page not in self._holders for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            self._cached.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full, held page to later sequences. If another got there first, that one stays."""
        if digest not in self._page_of:
            self._page_of[digest] = page
            self._digest_of[page] = digest

    def retract(self, digests: Iterable[bytes]) -> None:
        """Withdraw what was published under these, since it can no longer be trusted."""
        for digest in digests:
            if (page := self._page_of.pop(digest, None)) is not None:
                del self._digest_of[page]
                if page in self._cached:
                    del self._cached[page]
                    self._free.append(page)

    def check(self, held: Iterable[int]) -> None:
        """Raise unless `held` lists each page once for each holder, and every other page is free or cached."""
        unheld = len(self._free) + len(self._cached)
        if Counter(held) != self._holders or unheld + self.num_held != self.num_pages:
            raise RuntimeError(
                f"The pool's books do not balance: of {self.num_pages} pages, {self.num_held} are marked as held, "
                f"{len(self._free)} as free and {len(self._cached)} as cached."
            )
