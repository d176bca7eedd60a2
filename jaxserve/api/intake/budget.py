"""One budget for all that the front holds for its callers: memory, and places in the queue.

A call pays before it takes. Two parts are kept back, so that nobody can take it all: a share for each API key, and
some memory that only small calls may use. Only the server's event loop touches this.
"""

import ctypes
import gc
from collections import Counter
from typing import Self

from jaxserve.api.errors import ApiError
from jaxserve.api.intake.price import Price
from jaxserve.config import ServerArgs
from jaxserve.config.machine import host_memory

MIB = 1 << 20
_LEAST_MEMORY = 256 * MIB
_WAITING_CONTEXTS = 1024
_BYTES_PER_CONTEXT_TOKEN = 20
_WAITING_PICTURES = 64
_BYTES_PER_PICTURE = 16 * MIB
_WORTH_RETURNING = 16 * MIB
_SMALL_CALLS = 256
"""A call is small if this many like it would fit."""


def default_memory(max_num_seqs: int, max_model_len: int, *, takes_pictures: bool) -> int:
    """Room for a whole context in every slot, and in a thousand more requests that wait. Pictures get more."""
    wanted = (max_num_seqs + _WAITING_CONTEXTS) * max_model_len * _BYTES_PER_CONTEXT_TOKEN
    for_pictures = (max_num_seqs + _WAITING_PICTURES) * _BYTES_PER_PICTURE if takes_pictures else 0
    return min(max(wanted, _LEAST_MEMORY) + for_pictures, host_memory() // 4)


class _Pool:
    def __init__(self, total: int, *, reserved: int, num_tenants: int) -> None:
        """`reserved` is split among the tenants, if there are several."""
        self.total = total
        self.used = 0
        self.peak = 0
        self._used_by: Counter[str] = Counter()
        self._share = reserved // num_tenants if num_tenants > 1 else 0
        self._shares_of_others = self._share * (num_tenants - 1)

    @property
    def most(self) -> int:
        """What one tenant can have."""
        return self.total - self._shares_of_others

    def room(self, tenant: str, *, leaving: int = 0) -> int:
        """What a tenant may add now. Its own share is always there for it."""
        taken_from_shares = sum(min(used, self._share) for other, used in self._used_by.items() if other != tenant)
        free = self.total - self.used - (self._shares_of_others - taken_from_shares)
        return max(free - leaving, self._share - self._used_by[tenant])

    def add(self, tenant: str, amount: int) -> None:
        self.used += amount
        self.peak = max(self.peak, self.used)
        self._used_by[tenant] += amount
        if not self._used_by[tenant]:
            del self._used_by[tenant]


class Budget:
    def __init__(
        self, args: ServerArgs, *, max_num_seqs: int, max_model_len: int, num_tenants: int, takes_pictures: bool = False
    ) -> None:
        memory = default_memory(max_num_seqs, max_model_len, takes_pictures=takes_pictures)
        if args.request_memory is not None:
            memory = int(args.request_memory * 1024 * MIB)
        queue = args.max_queued_requests
        self.memory = _Pool(memory, reserved=memory // 2, num_tenants=num_tenants)
        self.places = _Pool(max_num_seqs + queue, reserved=queue // 2, num_tenants=num_tenants)

    def return_freed_memory(self) -> None:
        """glibc keeps what large calls have freed, until it is told to give it back to the system."""
        if self.memory.peak > 2 * self.memory.used + _WORTH_RETURNING:
            self.memory.peak = self.memory.used
            gc.collect()
            if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
                trim(0)

    def check_memory(self, tenant: str, size: int, cause: str, param: str | None, *, held: int = 0) -> None:
        """Raises unless a call that has `held` bytes could have `size`."""
        pool = self.memory
        for_small_calls = pool.total // 8 if size > pool.total // _SMALL_CALLS else 0
        if size > pool.most - for_small_calls:
            problem = (
                f"This call needs {size / MIB:,.0f} MiB, most of it for {cause}, and the limit for one call is "
                f"{(pool.most - for_small_calls) / MIB:,.0f} MiB. Ask for less at a time, or raise --request-memory."
            )
            raise ApiError(400, problem, param=param, code="call_too_large")
        if size > held and size - held > pool.room(tenant, leaving=for_small_calls):
            raise _overloaded(f"The server has no room now for the {size / MIB:,.1f} MiB that this call needs.")

    def check_most_places(self, count: int) -> None:
        if count > self.places.most:
            problem = (
                f"This call has {count:,} sequences, and the limit for one call is {self.places.most:,}. "
                "Send fewer prompts or a smaller n, or raise --max-queued-requests."
            )
            raise ApiError(400, problem, code="call_too_large")

    def check_places(self, tenant: str, count: int, *, held: int = 0) -> None:
        pool = self.places
        if count > held and count - held > pool.room(tenant):
            raise _overloaded(f"The server has {pool.used:,} sequences running or waiting, and no room for {count:,}.")


class Claim:
    """What one call holds of the budget, until its block is left."""

    def __init__(self, budget: Budget, tenant: str) -> None:
        self.tenant = tenant
        self._budget = budget
        self._memory = 0
        self._places = 0

    def check_memory(self, size: int, cause: str, param: str | None = None) -> None:
        self._budget.check_memory(self.tenant, size, cause, param, held=self._memory)

    def hold_memory(self, size: int, cause: str, param: str | None = None) -> None:
        """In place of what it held."""
        self.check_memory(size, cause, param)
        self._budget.memory.add(self.tenant, size - self._memory)
        self._memory = size

    def hold_places(self, count: int) -> None:
        self._budget.check_places(self.tenant, count, held=self._places)
        self._budget.places.add(self.tenant, count - self._places)
        self._places = count

    def pay(self, price: Price) -> None:
        """What can never fit is told so, even if the server is full just now."""
        self._budget.check_most_places(price.num_sequences)
        self.hold_memory(price.memory, price.cause, price.param)
        self.hold_places(price.num_sequences)

    def free_places(self, count: int) -> None:
        self.hold_places(self._places - count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.hold_places(0)
        self.hold_memory(0, "nothing")


def _overloaded(problem: str) -> ApiError:
    return ApiError(429, f"{problem} Try again shortly.", code="overloaded", headers={"Retry-After": "1"})
