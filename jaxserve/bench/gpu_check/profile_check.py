"""Where the time of a step goes, by kernel, in the engine that the `engine` part timed."""

from collections.abc import Iterator
from functools import partial

from jaxserve.bench.gpu_check import engines, probes
from jaxserve.bench.gpu_check.cases import Case, Context, Finding
from jaxserve.engine.llm import LLM

_LISTED_KERNELS = 25


def profile(context: Context) -> Iterator[Case]:
    cases = {
        "one stream": partial(_profile, context, requests=1, length=257, tokens=16),
        "256 streams": partial(_profile, context, requests=256, length=257, tokens=48),
        "prefill": partial(_profile, context, requests=1, length=4096, tokens=1),
    }
    yield from engines.on_one_engine(context, partial(probes.open_probed_engine, context), cases)


def _profile(context: Context, llm: LLM, *, requests: int, length: int, tokens: int) -> Finding:
    """Decoding finds all but the last token of each prompt cached, so its steps hold no prefill."""
    lengths = [engines.scaled(context, length)] * engines.scaled(context, requests)
    prompts = engines.random_prompts(llm, lengths)
    engines.generate(llm, prompts, 2)
    if tokens == 1:
        prompts = engines.random_prompts(llm, lengths)
    stats = llm._front.replicas.stats
    steps_before = stats.steps.total()
    probes.give(llm, "start_profile")
    try:
        engines.generate(llm, prompts, tokens)
    finally:
        kernels = probes.give(llm, "stop_profile")
    if not kernels:
        return {"problem": "the profiler saw no kernel, and the log may say why"}
    steps = stats.steps.total() - steps_before
    by_step = [{"name": name, "us": us / steps, "launches": launches / steps} for name, us, launches in kernels]
    return {
        "steps": steps,
        "kernel_us_a_step": sum(kernel["us"] for kernel in by_step),
        "launches_a_step": sum(kernel["launches"] for kernel in by_step),
        "costliest": by_step[0]["name"],
        "kernels": by_step[:_LISTED_KERNELS],
    }
