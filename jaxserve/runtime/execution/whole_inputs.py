"""The programs and the runner of a model that embeds or classifies. One program takes token ids to pooled vectors."""

import time
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxserve.models.caches import Cache
from jaxserve.models.decoder import Decoder
from jaxserve.models.encoders.whole_inputs import WholeInputs, pooled_outputs
from jaxserve.runtime.execution.programs import Lowering, Programs
from jaxserve.runtime.execution.runner import Runner
from jaxserve.runtime.execution.shapes import Shapes
from jaxserve.runtime.scheduling.plan import Plan, Sample, SlotLoad, StepResult

_NO_CACHE = Cache(pool=(), recurrent=())


class WholeInputPrograms(Programs):
    def __init__(self, model: Decoder, shapes: Shapes, *, page_size: int) -> None:
        super().__init__(model, shapes, model.layout.dtype)
        self.cache = _NO_CACHE
        self._page_size = page_size

    @property
    def state(self) -> tuple[Any, ...]:
        return ()

    def new_state(self) -> jax.stages.Lowered:
        return jax.jit(tuple).lower()

    def lowerings(self) -> dict[str, Lowering]:
        limits, layout = self.shapes.limits, self._layout
        of_model = self._family, self._config, self._model.description, self._head_settings
        description = repr(("whole inputs", of_model, layout.dtype, layout.backend, limits.num_slots, self._page_size))
        lowerings = {name: each for name, each in super().lowerings().items() if name == "load_adapter"}
        for bucket in limits.token_buckets.sizes:
            lowerings[f"forward_{bucket}"] = Lowering(partial(self.forward, bucket), description)
        return lowerings

    def forward(self, bucket: int) -> jax.stages.Lowered:
        layout, everywhere = self._layout, self._layout.sharding()
        edges, size = _edges(bucket, self.shapes.limits.num_slots)

        def forward(weights: list[Array], packed: Int[Array, " fields"]) -> Array:
            inputs = WholeInputs(*jnp.split(packed, edges))
            return pooled_outputs(self._model.rebuild(weights), inputs, page_size=self._page_size)

        shardings = [weight.sharding for weight in self._model.abstract], everywhere
        on_each = layout.on_each_device(forward, shardings, everywhere)
        program = jax.jit(on_each, out_shardings=everywhere, compiler_options=layout.backend.compiler_options)
        with jax.default_matmul_precision(layout.matmul_precision):
            return program.lower(self._model.abstract, self._everywhere(size))


class WholeInputRunner(Runner):
    """Nothing but the weights stays on the devices between steps."""

    def reset(self) -> None:
        self.cache = _NO_CACHE
        self._loads: dict[int, SlotLoad] = {}

    def release(self) -> None:
        pass

    def forward(self, plan: Plan) -> Sample:
        for slot, adapter in plan.adapters.items():
            assert self._adapters
            self._adapters.fill(slot, adapter, self.weights)
        self._loads |= {load.slot: load for load in plan.loads}
        bucket = self._limits.token_buckets.fit(len(plan.token_ids))
        outputs = self.programs[f"forward_{bucket}"](self.weights, self._pack(plan, bucket))
        outputs.copy_to_host_async()
        return lambda masks: partial(_fetch, plan.slots, outputs)

    def _pack(self, plan: Plan, bucket: int) -> np.ndarray:
        edges, size = _edges(bucket, self._limits.num_slots)
        packed = np.zeros(size, np.int32)
        token_ids, starts, second_segments, pooled_from, adapters = np.split(packed, edges)
        token_ids[: len(plan.token_ids)] = plan.token_ids
        starts[1:] = len(plan.token_ids)
        starts[1 : len(plan.slots) + 1] = np.cumsum(plan.token_counts)
        for place, (slot, length) in enumerate(zip(plan.slots, plan.token_counts, strict=True)):
            load = self._loads[slot]
            second_segments[place] = length if load.sampling.second_segment is None else load.sampling.second_segment
            pooled_from[place] = min(load.sampling.pooled_from, length - 1)
            adapters[place] = load.adapter_slot
        return packed


def _edges(bucket: int, num_slots: int) -> tuple[list[int], int]:
    """Where one buffer is cut into the fields of `WholeInputs`, and its size."""
    inputs = min(bucket, num_slots)
    *edges, size = accumulate([bucket, inputs + 1, inputs, inputs, inputs])
    return edges, size


def _fetch(slots: list[int], outputs: jax.Array) -> StepResult:
    vectors = np.asarray(outputs, "<f4")[: len(slots)]
    return StepResult(
        tokens=[],
        embeddings={slot: vector.tobytes() for slot, vector in zip(slots, vectors, strict=True)},
        broken=frozenset(np.flatnonzero(~np.isfinite(vectors).all(-1)).tolist()),
        forward_ended_at=time.monotonic(),
    )
