"""Times a vision tower with random weights. One layer stands in for the decoder, which is not run."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from time import monotonic
from typing import Any, cast

import jax
import numpy as np

from jaxserve.bench.gpu_check.cases import Case, Context, Finding
from jaxserve.bench.gpu_check.engines import OPTIONS, START_SECONDS, Config, model_folder
from jaxserve.config import EngineArgs
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import Start
from jaxserve.runtime.core import Device
from jaxserve.runtime.drafting.proposer import TargetRunner
from jaxserve.runtime.startup import startup, trial

QWEN3_VL_8B_TOWER: Config = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "deepstack_visual_indexes": [8, 16, 24],
}
_REHEARSED_TOWER: Config = {"depth": 2, "hidden_size": 64, "intermediate_size": 64, "deepstack_visual_indexes": [0]}
_ONE_LAYER: Config = {
    "architectures": ["Qwen3VLForConditionalGeneration"],
    "model_type": "qwen3_vl",
    "vocab_size": 512,
    "hidden_size": 4096,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 8,
}
_SMALLEST: dict[str, Any] = {"max_num_batched_tokens": 8, "max_num_seqs": 1, "num_gpu_blocks_override": 512}
_SIDES = 512, 1024, 2048
_RUNS = 3


def time(context: Context) -> Iterator[Case]:
    tower = QWEN3_VL_8B_TOWER | (_REHEARSED_TOWER if context.is_rehearsal else {})

    @cache
    def device() -> Device:
        with model_folder(context, _ONE_LAYER | {"vision_config": tower}) as folder:
            args = EngineArgs(folder, **OPTIONS | _SMALLEST)
            message = Start(args=asdict(args), files=ModelFiles.find(folder), is_first=True)
            return startup.start(message, lambda news: None, borrowed=jax.devices()[:1])

    def run(side: int) -> Finding:
        return _time_a_picture(device(), tower, side // 8 if context.is_rehearsal else side)

    for side in _SIDES:
        yield Case(f"{side} x {side} pixels", partial(run, side), START_SECONDS)


def _time_a_picture(device: Device, tower: Config, side: int) -> Finding:
    assert device.limits.tower
    tokens = side // device.limits.tower.token_pixels
    plan = trial.blank_picture(device.limits, tokens, tokens)
    times = []
    for _ in range(_RUNS):
        started = monotonic()
        device.runner.forward(plan).sample(None)()
        times.append(monotonic() - started)
    outputs = np.asarray(cast(TargetRunner, device.runner).target.cache.pictures.outputs)[:, : tokens**2]
    patches, size = (side // tower["patch_size"]) ** 2, tower["hidden_size"]
    flops = tower["depth"] * patches * 4 * size * (2 * size + tower["intermediate_size"] + patches)
    return {
        "tokens": tokens**2,
        "seconds": min(times),
        "tflop_per_s": flops / min(times) / 1e12,
        "problem": None if np.isfinite(outputs).all() and outputs.any(-1).all() else "some outputs are NaN or zero",
    }
