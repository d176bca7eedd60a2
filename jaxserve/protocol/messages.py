"""What crosses between the front and the core, as MessagePack."""

import asyncio
import enum
import struct
from typing import Any, Literal

import msgspec
from msgspec import Struct

from jaxserve.files.identity import ModelIdentity
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol import framing
from jaxserve.protocol.prompt_parts import Part
from jaxserve.protocol.stores import Stores
from jaxserve.sampling_params import KNOBS, LogprobsMode


class _Message(Struct, frozen=True, kw_only=True, tag=True):
    pass


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """After this many tokens of output, `closer` is the only choice wherever the grammar allows it."""

    tokens: int
    closer: int


class Grammar(Struct, frozen=True, kw_only=True):
    """What a sequence's output must match. The front has compiled it once, so it is known to compile."""

    lark: str
    last_resort_ids: frozenset[int] = frozenset()
    """Stop tokens that are allowed only where the grammar allows nothing else."""
    thinking_budget: ThinkingBudget | None = None


class Adapter(Struct, frozen=True, kw_only=True):
    """The front has checked it against the model."""

    name: str
    folder: str
    stamp: bytes
    """Tells it from any other, and from what the same folder held before."""


class Sampling(Struct, frozen=True, kw_only=True):
    """How a sequence's tokens are chosen. The front has checked every value."""

    max_tokens: int
    knobs: dict[str, float] = {}
    """By the names in KNOBS. Those that are neutral are left out."""
    top_k: int = 0
    logit_bias: bytes = b""
    """From `pack_bias`, since it may name every token, and is sent with each request of a call."""
    min_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    logprob_token_ids: list[int] = []
    """If there are any, a sampled token's alternatives are drawn from these."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    grammar: Grammar | None = None
    allowed_ids: bytes = b""
    """As int32. If there are any, no other token is chosen."""
    bad_words: list[list[int]] = []
    """Runs of tokens that the output never has."""
    adapter: Adapter | None = None
    embeds: bool = False
    """With max_tokens 0: report the prompt's pooled vector, or its last hidden state if the model generates."""
    second_segment: int | None = None
    """For a pair of texts: the first token whose type is 1."""
    pooled_from: int = 0
    """Pooling leaves out this many leading tokens."""
    cache_scope: bytes = b""
    """Empty, or a digest of whatever else two requests must have in common to share pages."""
    is_long: bool = False
    """Whether the sequence has outgrown CoreInfo.short_context."""
    may_draft: bool = True

    @property
    def has_masks(self) -> bool:
        """Whether the host says, before each token, which may come."""
        return bool(self.grammar or self.allowed_ids or self.bad_words)

    @property
    def adjusts_logits(self) -> bool:
        penalised = any(KNOBS[name].adjusts_logits for name in self.knobs)
        return bool(penalised or self.logit_bias or self.min_tokens or self.logprob_token_ids)


def pack_bias(bias: dict[int, float]) -> bytes:
    return b"".join(struct.pack("<if", token, value) for token, value in bias.items())


class SequenceState(Struct, frozen=True, kw_only=True):
    """All that a core needs, beside the prompt, to carry a sequence on."""

    id: int
    """Never reused, not even when the sequence is submitted again, so a late result finds no owner."""
    noise_key: int
    """64 bits which, with a position, determine the sampling noise there."""
    output: list[int] = []
    prompt_logprobs: int | None = None
    """Score the prompt, with this many alternatives a token."""


# From the front to the core.


class Start(_Message, frozen=True, kw_only=True):
    args: dict[str, Any]
    """The fields of an EngineArgs."""
    files: ModelFiles
    draft_files: ModelFiles | None = None
    """Those that the first core found for the draft model."""
    is_first: bool
    identity: ModelIdentity | None = None
    """That of the cores before this one."""
    is_standby: bool = False
    """Get as ready as is possible beside a core that serves, and say StandingBy."""
    trace_file: str | None = None
    stores: Stores | None = None
    """This host's."""
    generation: int = 0
    """New with each checkpoint, since a ModelIdentity only samples the weights. No other generation's page is used."""


class Vocabulary(_Message, frozen=True):
    """What grammars need of the tokenizer. It comes before the first request that has one."""

    spellings: list[bytes]
    eos_ids: frozenset[int]


class Add(_Message, frozen=True):
    """One request's unfinished sequences, whether new or replayed."""

    prompt: list[Part]
    sampling: Sampling
    sequences: list[SequenceState]
    priority: int = 0
    tenant: str = ""
    call: int | None = None
    """With `tenant`, whose share of the slots these count against."""
    serial: int = 0
    """Tells the request from every other of its engine."""
    reads_store: bool = True


class Abort(_Message, frozen=True):
    ids: list[int]


class Pace(_Message, frozen=True):
    overlap: bool
    step_budget: int


class Flush(_Message, frozen=True):
    """Say Flushed once the store has every page and state that has been reported so far."""


class Reset(_Message, frozen=True):
    """After a Fault, or at any time: forget every sequence, take up any new weights, rebuild the caches, say Ready."""

    asleep: bool = False
    """Leave the caches' memory free. No request comes before the next Reset."""
    empties_store: bool = False


# From the core to the front.


class Alive(_Message, frozen=True):
    """Sent while starting, at each sign of progress, and while idle."""

    is_busy: bool = False
    """There is work, and steps are waiting for a grammar, a mask or the store."""


class Flushed(_Message, frozen=True):
    """One for each Flush, in order."""


class StandingBy(_Message, frozen=True):
    """A standby can go no further. Sending this returns once a second Start has told it to take over."""


class CheckingKernel(_Message, frozen=True):
    """If the core dies or hangs before its next message, the kernel did it, and the next core must do without."""

    option: str
    """The one that chooses this kernel."""
    instead: str | bool = "xla"
    """That option's value for the next core."""


type CudaGraphs = Literal["step", "default", "none"]
"""One for a whole step; XLA's own choice, which leaves loops and collectives out; or none at all."""


class CoreInfo(Struct, frozen=True, kw_only=True):
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_pages: int
    page_size: int
    dtype: str
    device: str
    attention_backend: str
    matmul_backend: str
    weight_bytes: int
    pool_bytes: int
    flops_per_token: int
    """In the layers' matmuls; logits add `flops_per_row` for each row of them."""
    flops_per_row: int
    flops_per_pair: int
    """For a query that meets a key, in all layers."""
    cuda_graphs: CudaGraphs = "none"
    hidden_size: int = 0
    """The length of an embedding, or a classifier's number of labels."""
    has_head: bool = True
    """A checkpoint without one can only embed."""
    has_equal_bits: bool = False
    """A request's tokens and logprobs do not depend on how it is batched."""
    short_context: int | None = None
    """With LongRoPE, a sequence of more tokens than this turns all its keys by other angles."""
    max_picture_tokens: int = 0
    """The most placeholders that one Picture may have. 0 if no vision tower is loaded."""
    identity: ModelIdentity = ModelIdentity()


class Ready(_Message, frozen=True):
    info: CoreInfo
    seconds_per_work: float
    """Measured on a trial step, in the units of StepStarted.work."""
    adaptable: dict[str, tuple[int, int]] = {}
    """The modules that an adapter may change, with their outputs and inputs."""
    draft_files: ModelFiles | None = None


class Refused(_Message, frozen=True):
    """The core cannot start with this model and these options."""

    reason: str


class StepStarted(_Message, frozen=True):
    """Sent before a step reaches the device, so that the front knows whom to suspect if it never ends."""

    ids: list[int]
    num_tokens: int
    bucket: int
    work: float
    """A rough cost, in floating-point operations."""
    drafting_ids: list[int] = []
    encoding_ids: list[int] = []
    """Those of `ids` on whose pictures the tower works in this step. They may have no token in it, and nor may any."""


class TokenScores(Struct, frozen=True, array_like=True):
    """One position's logprobs, after any grammar's mask, and before temperature, penalties and filters."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]


class StepFinished(_Message, frozen=True):
    """The result of the oldest step in flight."""

    ids: list[int]
    tokens: list[int]
    """`tokens[i]` is the next token of sequence `ids[i]`. With drafts, a sequence may have several."""
    scores: dict[int, TokenScores] = {}
    """By index into `tokens`."""
    prompt_scores: list[tuple[int, int, list[TokenScores]]] = []
    """A sequence, the position of a prompt token, and the scores from that token on."""
    prefilled: list[int] = []
    """Sequences with max_tokens 0, which are now complete."""
    embeddings: dict[int, bytes] = {}
    """For those of them that embed, as float32."""
    admitted: list[tuple[int, int, int]] = []
    """A sequence that got its first turn, its tokens looked up in the prefix cache, and those found."""
    drafts: list[tuple[int, int]] = []
    """For each sequence that had drafts: how many, and how many were kept."""
    pictures_encoded: int = 0
    """Those that the tower finished in this step. One that is found in a cache does not count."""
    num_running: int = 0
    pages_in_use: int = 0
    preemptions: int = 0
    compiles: int = 0
    idle_seconds: float = 0.0
    """How long the device waited for this step while there was work to do."""


class SequenceFailed(_Message, frozen=True):
    id: int
    reason: str


class Cause(enum.StrEnum):
    """Why a core failed. The values are stored in incident reports, and label a metric."""

    KILLED = enum.auto()
    STOPPED = enum.auto()
    CRASH = enum.auto()
    HANG = enum.auto()
    STEP_ERROR = enum.auto()
    SCHEDULER_ERROR = enum.auto()
    OUT_OF_MEMORY = enum.auto()
    DEVICE_ERROR = enum.auto()
    FRONT_ERROR = enum.auto()
    HOST_LOST = enum.auto()

    @property
    def is_from_outside(self) -> bool:
        """A signal from outside says little about the request that happened to be running."""
        return self in (Cause.KILLED, Cause.STOPPED)


class Fault(_Message, frozen=True):
    """An exception that is not one sequence's. The core now ignores everything but Reset."""

    cause: Cause
    traceback: str


type ToCore = Start | Vocabulary | Add | Abort | Pace | Flush | Reset
type ToFront = (
    Alive
    | StandingBy
    | CheckingKernel
    | Ready
    | Refused
    | StepStarted
    | StepFinished
    | SequenceFailed
    | Flushed
    | Fault
)


def frame(message: ToCore | ToFront) -> bytes:
    return framing.frame(msgspec.msgpack.encode(message))


async def read_message[T](stream: asyncio.StreamReader, decoder: msgspec.msgpack.Decoder[T]) -> T | None:
    """The next message, or None once the other process has gone."""
    try:
        return decoder.decode(await framing.read(stream))
    except (EOFError, ConnectionError):
        return None
