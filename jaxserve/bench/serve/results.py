"""A run's figures, with the names and definitions of `vllm bench serve`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from jaxserve.bench.measure import Run
from jaxserve.bench.routes import Json
from jaxserve.bench.stream import Stream

TIMES = {
    "ttft": ("TTFT", "Time to First Token"),
    "tpot": ("TPOT", "Time per Output Token (excl. 1st token)"),
    "itl": ("ITL", "Inter-token Latency"),
    "e2el": ("E2EL", "End-to-end Latency"),
    "client_queue_time": ("Client Queue Time", "Client-side Queueing"),
    "e2el_including_client_queue": ("E2EL incl. Client Queue", "Queue-inclusive End-to-end Latency"),
}
"""Each kind of time, with its label and its heading."""
_SECTIONS = {
    "": {
        "completed": "Successful requests",
        "failed": "Failed requests",
        "max_concurrency": "Maximum request concurrency",
        "request_rate": "Request rate configured (RPS)",
        "duration": "Benchmark duration (s)",
        "total_input_tokens": "Total input tokens",
        "total_cached_tokens": "Input tokens from the prefix cache",
        "total_output_tokens": "Total generated tokens",
        "request_throughput": "Request throughput (req/s)",
        "input_sequence_throughput": "Input throughput (inputs/s)",
        "request_goodput": "Request goodput (req/s)",
        "output_throughput": "Output token throughput (tok/s)",
        "max_output_tokens_per_s": "Peak output token throughput (tok/s)",
        "max_concurrent_requests": "Peak concurrent requests",
        "total_token_throughput": "Total token throughput (tok/s)",
    },
    "Probe Requests": {
        "probe_completed": "Probe requests completed",
        "probe_failed": "Probe requests failed",
        "probe_median_e2el_ms": "Median probe E2EL (ms)",
        "probe_p99_e2el_ms": "P99 probe E2EL (ms)",
        "probe_max_e2el_ms": "Max probe E2EL (ms)",
    },
}
_DRAFTS = {
    "spec_decode_acceptance_rate": "Acceptance rate (%)",
    "spec_decode_acceptance_length": "Acceptance length",
    "spec_decode_num_drafts": "Drafts",
    "spec_decode_draft_tokens": "Draft tokens",
    "spec_decode_accepted_tokens": "Accepted tokens",
}
_WIDTH = 50


@dataclass(frozen=True, kw_only=True)
class Wanted:
    """Which figures to work out."""

    generates: bool
    times: Sequence[str]
    percentiles: Sequence[float]
    limits: Mapping[str, float]
    """Of a good request, in seconds, by the kind of time."""


def figures(run: Run, wanted: Wanted, probes: Sequence[Stream] = ()) -> Json:
    done = [stream for stream in run.streams if not stream.problem]
    inputs, outputs = sum(s.prompt_tokens for s in done), sum(s.output_tokens for s in done)
    result: Json = {
        "duration": run.seconds,
        "completed": len(done),
        "failed": len(run.streams) - len(done),
        "total_input_tokens": inputs,
        "request_throughput": len(done) / run.seconds,
        "total_token_throughput": (inputs + outputs) / run.seconds,
        "latencies": [0.0 if stream.problem else stream.e2el for stream in run.streams],
        "queue_times": [stream.waited for stream in run.streams],
    }
    good = [s for s in done if all(getattr(s, kind) <= limit for kind, limit in wanted.limits.items())]
    result["request_goodput"] = len(good) / run.seconds if wanted.limits else None
    if wanted.generates:
        result["total_cached_tokens"] = sum(stream.cached_tokens for stream in done)
        result["total_output_tokens"] = outputs
        result["output_throughput"] = outputs / run.seconds
        result |= _busiest_second(done)
    else:
        result["total_input_sequences"] = sum(stream.inputs for stream in done)
        result["input_sequence_throughput"] = result["total_input_sequences"] / run.seconds
    for kind in wanted.times:
        milliseconds = 1e3 * np.array(seconds_of(kind, done) or [0])
        result[f"mean_{kind}_ms"] = float(milliseconds.mean())
        result[f"median_{kind}_ms"] = float(np.median(milliseconds))
        result[f"std_{kind}_ms"] = float(milliseconds.std())
        for percentile in wanted.percentiles:
            result[f"p{percentile:g}_{kind}_ms"] = float(np.percentile(milliseconds, percentile))
    return result | _probes(probes) | _drafts(run)


def seconds_of(kind: str, done: Sequence[Stream]) -> list[float]:
    match kind:
        case "itl":
            return [gap for stream in done for gap in _gaps(stream)]
        case "tpot":
            return [stream.tpot for stream in done if stream.output_tokens > 1]
        case "client_queue_time":
            return [stream.waited for stream in done]
        case "e2el_including_client_queue":
            return [stream.waited + stream.e2el for stream in done]
    return [getattr(stream, kind) for stream in done]


def each_request(streams: Sequence[Stream]) -> Json:
    return {
        "input_lens": [stream.prompt_tokens for stream in streams],
        "cached_lens": [stream.cached_tokens for stream in streams],
        "output_lens": [0 if stream.problem else stream.output_tokens for stream in streams],
        "start_times": [stream.started_at for stream in streams],
        "ttfts": [stream.ttft if stream.chunk_times else 0.0 for stream in streams],
        "itls": [_gaps(stream) for stream in streams],
        "generated_texts": ["".join(stream.texts) for stream in streams],
        "errors": [stream.problem or "" for stream in streams],
    }


def _gaps(stream: Stream) -> list[float]:
    return [later - earlier for earlier, later in pairwise(stream.chunk_times)]


def _busiest_second(done: list[Stream]) -> Json:
    """A request counts as concurrent in every second that it touches."""
    start = min((stream.started_at for stream in done), default=0)
    tokens: dict[int, float] = {}
    requests: Counter[int] = Counter()
    for stream in done:
        requests.update(range(int(stream.started_at - start), int(stream.chunk_times[-1] - start) + 1))
        for moment in stream.chunk_times:
            second = int(moment - start)
            tokens[second] = tokens.get(second, 0) + stream.output_tokens / len(stream.chunk_times)
    return {
        "max_output_tokens_per_s": max(tokens.values(), default=0.0),
        "max_concurrent_requests": max(requests.values(), default=0),
    }


def _probes(probes: Sequence[Stream]) -> Json:
    if not probes:
        return {}
    milliseconds = [1e3 * probe.e2el for probe in probes if not probe.problem]
    result: Json = {"probe_completed": len(milliseconds), "probe_failed": len(probes) - len(milliseconds)}
    if milliseconds:
        for name, percentile in ("median", 50), ("p99", 99), ("max", 100):
            result[f"probe_{name}_e2el_ms"] = float(np.percentile(milliseconds, percentile))
    return result


def _drafts(run: Run) -> Json:
    if run.before and run.after:
        with suppress(KeyError, ZeroDivisionError):  # The server does not speculate.
            names = (f"vllm:spec_decode_num_{what}_total" for what in ("drafts", "draft_tokens", "accepted_tokens"))
            drafts, drafted, accepted = (int(run.after[name] - run.before[name]) for name in names)
            values = 100 * accepted / drafted, 1 + accepted / drafts, drafts, drafted, accepted
            return dict(zip(_DRAFTS, values, strict=True))
    return {}


def printed(result: Json, wanted: Wanted) -> Iterator[str]:
    """Line for line as scripts expect to find it."""
    sections = dict(_SECTIONS)
    for kind in wanted.times:
        label, heading = TIMES[kind]
        statistics = ["mean", "median", *(f"p{percentile:g}" for percentile in wanted.percentiles)]
        sections[heading] = {f"{name}_{kind}_ms": f"{name.capitalize()} {label} (ms)" for name in statistics}
    sections["Speculative Decoding"] = _DRAFTS
    yield " Serving Benchmark Result ".center(_WIDTH, "=")
    for heading, labels in sections.items():
        rows = {label: result[name] for name, label in labels.items() if isinstance(result.get(name), int | float)}
        if heading and rows:
            yield heading.center(_WIDTH, "-")
        for label, value in rows.items():
            yield f"{label + ':':<40} {value:{'.2f' if isinstance(value, float) else 'd'}}"
    yield "=" * _WIDTH
