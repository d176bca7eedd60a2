"""Measure speed: of the engine in this process, or of any OpenAI-compatible server."""

import argparse
import math
import os
import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxserve.cli.flags import add_flags, count, engine_args, given_options, positive
from jaxserve.config import EngineArgs
from jaxserve.errors import StartupError

if TYPE_CHECKING:
    from jaxserve.bench.embedding import EmbeddingReport
    from jaxserve.bench.load import Target
    from jaxserve.bench.report import Report
    from jaxserve.bench.workloads import Job

USAGE = "jaxserve bench {throughput,latency,serve,embed} [options]"
_LENGTH = 128


def configure(parser: argparse.ArgumentParser) -> None:
    modes = parser.add_subparsers(required=True, dest="mode", prog="jaxserve bench")
    for mode, about in {
        "throughput": "Give an engine all the requests at once.",
        "latency": "Give an engine one small batch after another.",
        "serve": "Drive a running server over HTTP.",
    }.items():
        usage = f"jaxserve bench {mode} {'' if mode == 'serve' else 'MODEL '}[options]"
        command = modes.add_parser(mode, help=about, description=about, usage=usage)
        add = command.add_argument
        if mode == "latency":
            add("--batch-size", type=positive, default=1, metavar="N", help="Requests in a batch. Default: 1.")
            add("--num-iters", type=positive, default=5, metavar="N", help="Batches. Default: 5.")
        else:
            add("--num-prompts", type=positive, metavar="N", help="Requests. Default: 32, or all of a dataset.")
            add("--max-concurrency", type=positive, metavar="N", help="The most in flight at once. Default: all.")
            add("--request-rate", type=_rate, metavar="X", help="Poisson arrivals a second. Default: all at once.")
        if mode == "serve":
            add("--base-url", default="http://127.0.0.1:8000", metavar="URL", help="Default: %(default)s.")
            add("--model", help="The model to ask for. Default: the first that the server lists.")
            add("--api-key", metavar="KEY", help="The server's key. Default: $JAXSERVE_API_KEY.")
            add("--seed", type=int, metavar="N", help="Repeat the same random prompts. Default: new ones.")
        _add_workload_and_report_flags(command)
        if mode != "serve":
            add_flags(command, EngineArgs)
    _configure_embed(modes)


def _configure_embed(modes: Any) -> None:
    about = "Embed passages of mixed length, with an engine or a running server."
    command = modes.add_parser("embed", help=about, description=about, usage="jaxserve bench embed MODEL [options]")
    add = command.add_argument
    add("--num-prompts", type=positive, metavar="N", help="Passages. Default: 2,000, or all of a dataset.")
    add("--dataset-path", metavar="FILE", help='JSONL with a "prompt" on each line.')
    add("--batch-size", type=positive, metavar="N", help="Passages in a call. Default: all, or 32 for a server.")
    add("--base-url", metavar="URL", help="Drive this server. MODEL is then the name to ask for, and may be left out.")
    add("--max-concurrency", type=positive, metavar="N", help="The most calls to the server at once. Default: 4.")
    add("--api-key", metavar="KEY", help="The server's key. Default: $JAXSERVE_API_KEY.")
    add("--output-json", metavar="FILE", help="Also write the report here.")
    add_flags(command, EngineArgs)


def _add_workload_and_report_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("Workload").add_argument
    add("--input-len", type=positive, metavar="N", help=f"Random tokens in a prompt. Default: {_LENGTH}.")
    add("--output-len", type=positive, metavar="N", help=f"Tokens to generate. Default: a dataset's, or {_LENGTH}.")
    add("--range-ratio", type=_ratio, metavar="X", help="Vary both lengths by up to this share either way.")
    add("--prefix-len", type=_natural, metavar="N", help="Start every prompt with the same N more tokens.")
    add("--dataset-path", metavar="FILE", help='ShareGPT conversations, or JSONL with "prompt" and "output_tokens".')
    add = command.add_argument_group("Report").add_argument
    goodput = "The limits for a good request, in ms. Default: ttft:2000 tpot:200."
    add("--goodput", type=_limit, nargs="+", default=[], metavar="NAME:MS", help=goodput)
    add("--output-json", metavar="FILE", help="Also write the report here.")
    add("--skip-peaks", action="store_true", help="Do not measure the device's peak bandwidth and FLOP/s.")


def run(parsed: argparse.Namespace) -> int:
    output = Path(parsed.output_json) if parsed.output_json else None
    if output and (output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK)):
        raise StartupError(f"--output-json cannot be written to {output}. Name a file in a folder that exists.")
    report = _embed(parsed) if parsed.mode == "embed" else _generate(parsed)
    import msgspec
    from rich.console import Console

    hidden = "run", "api_key", "goodput", "output_json"
    report.settings = {name: value for name, value in vars(parsed).items() if name not in hidden and value is not None}
    Console().print(report.table())
    if output:
        output.write_bytes(msgspec.json.format(msgspec.json.encode(report)) + b"\n")
    return 1 if getattr(report, "failed", 0) else 0


def _embed(parsed: argparse.Namespace) -> "EmbeddingReport":
    if parsed.base_url and given_options(parsed, EngineArgs).keys() - {"model"}:
        raise StartupError("--base-url drives a server that is running. Leave the engine's options out.")
    if not parsed.base_url and (parsed.max_concurrency or parsed.api_key):
        raise StartupError("--max-concurrency and --api-key need --base-url.")
    args = None if parsed.base_url else engine_args(parsed)
    dataset = _read_dataset(parsed)
    import asyncio
    from dataclasses import asdict

    from jaxserve.bench.embedding import NUM_PASSAGES, EmbeddingReport, embed_over_http, embed_with, mixed_passages
    from jaxserve.bench.load import server_target
    from jaxserve.engine.llm import LLM

    passages = [job.prompt for job in dataset] if dataset else mixed_passages(parsed.num_prompts or NUM_PASSAGES)

    async def over_http() -> tuple[str, int, float]:
        key = parsed.api_key or os.environ.get("JAXSERVE_API_KEY")
        embed = partial(
            embed_over_http, batch_size=parsed.batch_size or 32, concurrency=parsed.max_concurrency or 4, api_key=key
        )
        async with server_target(parsed.base_url, model=getattr(parsed, "model", None), api_key=key) as target:
            await embed(parsed.base_url, target.model, ["Hello"])
            started = time.monotonic()
            _, tokens = await embed(parsed.base_url, target.model, passages)
            return target.model, tokens, time.monotonic() - started

    if args:
        with LLM(**asdict(args)) as llm:
            embed_with(llm, [[1]])
            started = time.monotonic()
            tokens = embed_with(llm, passages, batch_size=parsed.batch_size)
            model, seconds = args.model, time.monotonic() - started
    else:
        model, tokens, seconds = asyncio.run(over_http())
    return EmbeddingReport(model=model, passages=len(passages), tokens=tokens, seconds=seconds)


def _generate(parsed: argparse.Namespace) -> "Report":
    args = None if parsed.mode == "serve" else engine_args(parsed)
    dataset = _read_dataset(parsed)
    import asyncio

    from jaxserve.bench.load import engine_target, server_target
    from jaxserve.engine.async_engine import AsyncLLMEngine

    async def over_http() -> "Report":
        key = parsed.api_key or os.environ.get("JAXSERVE_API_KEY")
        async with server_target(parsed.base_url, model=parsed.model, api_key=key) as target:
            return await _benchmark(target, parsed, dataset)

    if not args:
        return asyncio.run(over_http())
    engine = AsyncLLMEngine(args)
    try:
        return asyncio.run(_benchmark(engine_target(engine), parsed, dataset))
    finally:
        engine.shutdown()


def _wanted(parsed: argparse.Namespace) -> int | None:
    return parsed.batch_size * parsed.num_iters if parsed.mode == "latency" else parsed.num_prompts


def _read_dataset(parsed: argparse.Namespace) -> "list[Job] | None":
    if not parsed.dataset_path:
        return None
    from jaxserve.bench.workloads import read_jobs

    for name in "input_len", "range_ratio", "prefix_len":
        if getattr(parsed, name, None) is not None:
            raise StartupError(f"--{name.replace('_', '-')} shapes random prompts. Leave it or --dataset-path out.")
    output_len = getattr(parsed, "output_len", None)
    jobs, skipped = read_jobs(parsed.dataset_path, output_len=output_len, default_output_len=_LENGTH)
    if skipped:
        print(f"Skipped {skipped:,} conversations that are too long or hold no exchange.", file=sys.stderr)
    if (wanted := _wanted(parsed)) and wanted > len(jobs):
        raise StartupError(f"{parsed.dataset_path} holds {len(jobs):,} requests, and {wanted:,} were asked for.")
    return jobs[:wanted]


async def _benchmark(target: "Target", parsed: argparse.Namespace, dataset: "list[Job] | None") -> "Report":
    from jaxserve.bench.measure import core_info, measure, peaks_of
    from jaxserve.bench.report import Goal
    from jaxserve.bench.workloads import random_jobs

    jobs = dataset or random_jobs(
        _wanted(parsed) or 32,
        parsed.input_len or _LENGTH,
        parsed.output_len or _LENGTH,
        range_ratio=parsed.range_ratio or 0,
        prefix_len=parsed.prefix_len or 0,
        vocab_size=int((await core_info(target)).get("vocab_size", 0)),
        seed=getattr(parsed, "seed", None),
    )
    print(f"Sending {len(jobs):,} requests.", file=sys.stderr)
    goal = Goal(**dict(parsed.goodput))
    if parsed.mode == "latency":
        batches = (jobs[first : first + parsed.batch_size] for first in range(0, len(jobs), parsed.batch_size))
        report = await measure(target, *batches, goal=goal)
    else:
        report = await measure(target, jobs, concurrency=parsed.max_concurrency, rate=parsed.request_rate, goal=goal)
    report.peaks = None if parsed.skip_peaks else await peaks_of(target)
    return report


def _natural(text: str) -> int:
    if (value := count(text)) < 0:
        raise argparse.ArgumentTypeError(f"must be at least 0, and is {value}")
    return value


def _rate(text: str) -> float | None:
    if not (value := float(text)) > 0:
        raise argparse.ArgumentTypeError(f"must be above 0, and is {text}")
    return None if value == math.inf else value


def _ratio(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be from 0 to 1, and is {text}")
    return value


def _limit(text: str) -> tuple[str, float]:
    name, _, milliseconds = text.partition(":")
    if name not in ("ttft", "tpot") or not 0 < float(milliseconds) < math.inf:
        raise argparse.ArgumentTypeError(f"must be ttft:MS or tpot:MS, and is {text}")
    return f"{name}_seconds", float(milliseconds) / 1000
