"""The static sizes for a model that takes whole inputs, and so has no pool to size."""

from dataclasses import replace

from jaxserve.config import EngineArgs
from jaxserve.models.backend import DeviceDefaults
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.buckets import Ladder
from jaxserve.runtime.scheduling.limits import Limits

_SMALLEST_BUCKET = 32
_HALVES_FROM = 1024


def for_whole_inputs(shapes: Shapes, args: EngineArgs, defaults: DeviceDefaults) -> Shapes:
    """No stream waits for a step to end, and a slot takes no memory, so both defaults are larger than a generator's."""
    step_tokens = args.max_num_batched_tokens or 2 * defaults.step_tokens
    slots = args.max_num_seqs or 4 * defaults.most_sequences
    largest = max(step_tokens, shapes.max_model_len)
    halves_from = largest if defaults.has_host_memory else _HALVES_FROM  # The CPU's kernels skip padding.
    limits = Limits(
        # The scheduler counts in pages. Each input gets one that it never fills, and they never run out.
        num_pages=2 * slots,
        page_size=shapes.max_model_len + 1,
        num_slots=slots,
        token_buckets=Ladder.up_to(largest, smallest=_SMALLEST_BUCKET, halves_from=halves_from),
        row_buckets=Ladder((slots,)),
        tolerated_padding=0,
        prefix_caching=False,
        num_adapter_slots=shapes.limits.num_adapter_slots,
        whole_input_tokens=step_tokens,
    )
    return replace(shapes, limits=limits)
