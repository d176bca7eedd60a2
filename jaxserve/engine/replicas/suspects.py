"""Decides which requests may leave a replica whose core has failed, so that a poison request cannot go round them all.

Those that were in flight are suspects. They move once, together, and never to the last replica that is serving.
Whoever then sees a second core fail stays with that replica, and goes on trial there as if it were the only one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from jaxserve.engine.recovery.blame import TRIAL_TOKENS
from jaxserve.engine.recovery.incidents import CoreState
from jaxserve.engine.requests.request import Request


@dataclass
class _Record:
    danger_ends: int = 0
    """The progress at which it is past the last failure that it saw."""
    replicas: set[int] = field(default_factory=set)
    """Those whose failure may have been its doing."""
    is_suspect: bool = False
    stays: bool = False


class Suspects:
    def __init__(self) -> None:
        self._records: dict[Request, _Record] = {}

    def knows(self, request: Request) -> bool:
        """Whether it has seen a failure, or been moved."""
        return request in self._records

    def after_failure(self, replica: int, state: CoreState, others: Iterable[Request], *, num_serving: int) -> None:
        """`others` are the replica's requests that were not in the core, and have no trial to come."""
        records = self._records
        present = set(filter(None, state.present))
        is_outside = state.cause.is_from_outside
        for request in others:
            if request in records and records[request].stays:  # The core fails without it too.
                del records[request]
        stuck = {r for r in present if r in records and r.progress < records[r].danger_ends}
        # An earlier suspect that is at the same point again accounts for this failure, and leaves the rest unlikely.
        is_explained = is_outside or any(records[request].replicas for request in stuck)
        # A core that survived is back sooner than another could compute the suspects' contexts.
        keeps_suspects = state.core_survived or (num_serving < 2 and not is_explained)
        for request in state.in_core:
            record = records.setdefault(request, _Record())
            may_be_cause = request in stuck or not is_outside
            is_second = request in stuck or (may_be_cause and bool(record.replicas))
            record.danger_ends = request.progress + TRIAL_TOKENS
            record.is_suspect = may_be_cause and request in present
            record.stays = is_second or (record.is_suspect and keeps_suspects)
            if may_be_cause:
                record.replicas.add(replica)

    def is_suspect(self, request: Request) -> bool:
        return request in self._records and self._records[request].is_suspect

    def may_leave(self, request: Request, *, is_accused: bool, is_stranded: bool) -> bool:
        """A replica that cannot start holds no trials, so it keeps only those that have already seen two fail."""
        record = self._records.get(request) or _Record()
        is_held = is_accused or record.stays
        return not is_held or (is_stranded and len(record.replicas) < 2)

    def moved(self, request: Request) -> None:
        self._records.setdefault(request, _Record()).stays = False

    def forget(self, request: Request) -> None:
        self._records.pop(request, None)
