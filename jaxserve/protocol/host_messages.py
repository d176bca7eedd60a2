"""The messages between host 0's core, another host's agent, and that agent's follower process.

front ── core ═══ authenticated channel ═══ agent ── follower
          ╚═══════ jax.distributed and the collectives ═╝

A follower speaks to its agent as a core does to a front, and the agent passes it all on.
"""

from msgspec import Struct

from jaxserve.protocol.messages import Cause, Start, ToFront

BEAT_SECONDS = 0.2

EXIT_CAUSES = {
    80: Cause.HOST_LOST,
    81: Cause.OUT_OF_MEMORY,
    82: Cause.CRASH,
    83: Cause.DEVICE_ERROR,
    84: Cause.STEP_ERROR,
}
"""How host 0's core tells its front why the group ended. One fault brings on others, so the first here counts."""


class _Message(Struct, frozen=True, kw_only=True, tag=True):
    pass


class Beat(_Message, frozen=True):
    """An agent sends these while its follower process runs, and host 0 answers each."""


class Welcome(_Message, frozen=True):
    """Host 0 speaks first, since a reload may have changed what there is to load."""

    checkpoint: str | None
    """The folder that has taken the model's place."""
    load_format: str | None
    identity: dict[str, str] = {}
    """Its own, by which a host knows whether the weights that it has kept are still wanted."""


class Join(_Message, frozen=True):
    rank: int
    identity: dict[str, str]


class Ended(_Message, frozen=True):
    """The follower process died."""

    cause: Cause
    details: str


class Rejected(_Message, frozen=True):
    reason: str
    is_final: bool


class Follow(_Message, frozen=True):
    """From an agent to its follower process, in place of a Start."""

    start: Start
    scratch: str
    """A folder that lasts as long as the process."""


class RunForward(_Message, frozen=True):
    plan: bytes
    """As MessagePack, since an agent knows nothing of the core's types."""


class RunSampler(_Message, frozen=True):
    """Complete the last forward pass."""

    masked_rows: list[int] = []
    mask_bits: bytes = b""
    """Empty if the step has no masks."""
    words_per_row: int = 0


class RunTransfers(_Message, frozen=True):
    transfers: bytes
    """As MessagePack."""


class ResetCaches(_Message, frozen=True):
    pass


class ReleaseCaches(_Message, frozen=True):
    pass


class AdapterPiece(_Message, frozen=True):
    """The next bytes of one of an adapter's files."""

    stamp: bytes
    filename: str
    content: bytes


class DropAdapter(_Message, frozen=True):
    stamp: bytes


type Order = RunForward | RunSampler | RunTransfers | ResetCaches | ReleaseCaches | AdapterPiece | DropAdapter
type ToAgent = Beat | Welcome | Rejected | Start | Order
type FromAgent = Beat | Join | Ended | ToFront
