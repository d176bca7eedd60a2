"""Faults the device under running streams, and kills their core. The streams must go on as if nothing had happened."""

import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from jaxserve.bench.gpu_check import engines, probes
from jaxserve.bench.gpu_check.accuracy_check import TOLERANCE, logprobs_of, relative_error, score, tokens_of
from jaxserve.bench.gpu_check.cases import Case, Context, Finding, joined
from jaxserve.engine.llm import LLM
from jaxserve.outputs import RequestOutput

_TOKENS = 512
_STANDBY_SECONDS = 4
"""With the run that has no fault, long enough for a standby's imports."""


def faults(context: Context) -> Iterator[Case]:
    cases = {"device fault": partial(_device_fault, context), "SIGKILL": partial(_kill, context)}
    yield from engines.on_one_engine(context, partial(probes.open_probed_engine, context), cases)


def _device_fault(context: Context, llm: LLM) -> Finding:
    probes.give(llm, "compile_trap")
    return _survive(context, llm, partial(probes.give, llm, "trap"))


def _kill(context: Context, llm: LLM) -> Finding:
    return _survive(context, llm, lambda: os.kill(probes.core_pid(llm), signal.SIGKILL))


def _survive(context: Context, llm: LLM, strike: Callable[[], None]) -> Finding:
    stats = llm._front.replicas.stats
    prompts = engines.random_prompts(llm, [engines.scaled(context, 1024)] * engines.scaled(context, 16))
    generate = partial(engines.generate, llm, prompts, _TOKENS, temperature=2, logprobs=0)
    expected = generate()
    if llm._front.args.standby_core:
        time.sleep(_STANDBY_SECONDS)
    restarts_before = stats.restarts.copy()
    compiles_before = stats.compiles_while_serving
    pid = probes.core_pid(llm)
    strike_at = stats.generation_tokens + len(prompts) * _TOKENS // 4

    with ThreadPoolExecutor(1) as pool:
        outputs = pool.submit(generate)
        while stats.generation_tokens < strike_at and not outputs.done():
            time.sleep(0.002)
        strike()
        pause = _longest_pause(lambda: stats.generation_tokens, until=outputs.done)

    restarts = stats.restarts - restarts_before
    finding = _compare(llm, outputs.result(), expected)
    problems = [finding.pop("problem")]
    if restarts.total() != 1 or probes.core_pid(llm) == pid:
        problems.append(f"one restart should have replaced the core, and there were {restarts.total()}")
    if stats.compiles_while_serving > compiles_before:
        problems.append("it compiled while serving")
    return finding | {
        "pause_seconds": pause,
        "cause": ", ".join(cause.value for cause in restarts),
        "problem": joined(problems),
    }


def _compare(llm: LLM, got: list[RequestOutput], expected: list[RequestOutput]) -> Finding:
    ours = [output.outputs[0].token_ids for output in got]
    theirs = [output.outputs[0].token_ids for output in expected]
    if any(len(tokens) != _TOKENS for tokens in ours):
        return {"problem": "a stream has the wrong number of tokens"}
    finding: Finding = {
        "streams": len(ours),
        "identical": sum(map(list.__eq__, ours, theirs)),
        "agreement": agreement(ours, theirs),
        "logprob_error": _context_error(llm, got),
        "without_a_fault": _context_error(llm, expected),
        "problem": None,
    }
    if llm._front.info.has_equal_bits and ours != theirs:
        finding["problem"] = "it claims equal bits, and a stream changed"
    elif finding["agreement"] < 0.25:
        finding["problem"] = "a stream lost or repeated a token"
    elif not finding["logprob_error"] <= max(TOLERANCE, 2 * finding["without_a_fault"]):
        finding["problem"] = "a stream went on from a wrong context"
    return finding


def _longest_pause(read: Callable[[], int], *, until: Callable[[], bool]) -> float:
    longest = 0.0
    last = read()
    changed_at = time.monotonic()
    while not until():
        time.sleep(0.002)
        longest = max(longest, time.monotonic() - changed_at)
        if read() != last:
            last = read()
            changed_at = time.monotonic()
    return longest


def agreement(got: list[list[int]], expected: list[list[int]]) -> float:
    """The share of tokens that are equal in the last eighth of the worst stream.

    Without equal bits, rounding may change a token. The noise of a position mostly decides its token, so the
    streams still agree on most later ones. After a token that is lost or repeated, they agree on none.
    """
    is_equal = np.equal(got, expected)
    return float(is_equal[:, -is_equal.shape[1] // 8 :].mean(1).min())


def _context_error(llm: LLM, outputs: list[RequestOutput]) -> float:
    """How far the streams' logprobs are from those of the same tokens as a prompt. A wrong cache shows in this."""
    got = [logprobs_of(output) for output in outputs]
    expected = [scored[-_TOKENS:] for scored in score(llm, [tokens_of(output) for output in outputs])]
    return relative_error(got, expected, slice(_TOKENS // 2, None))
