"""The flags of `jaxserve bench compare`."""

import argparse
from typing import TYPE_CHECKING

from jaxserve.cli import bench_values as values
from jaxserve.cli.flags import positive

if TYPE_CHECKING:
    from jaxserve.bench.compare.verdict import Comparison


def configure(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("urls", nargs=2, metavar="URL", help="The two servers.")
    meaning = "Given once, it is for both servers, and given twice, for each in turn."
    add("--model", action="append", metavar="NAME", help=f"{meaning} Default: the first that each lists.")
    add("--api-key", action="append", metavar="KEY", help=f"Likewise. {values.KEY_DEFAULT}")
    add("--insecure", action="store_true", help="Accept any TLS certificate.")
    add("--backend", choices=("openai", "openai-chat"), help="Only completions, or only chat. Default: both.")
    add("--dataset-path", metavar="FILE", help='ShareGPT, or JSONL with "prompt" or "messages". Default: 12 prompts.')
    add("--num-prompts", type=positive, metavar="N", help="Only the first N. Default: all.")
    add("--output-len", type=positive, default=48, metavar="N", help="The most tokens of a reply. Default: 48.")
    add("--max-concurrency", type=positive, default=8, metavar="N", help="The most in flight at once. Default: 8.")
    meaning = "How far rounding may move one logprob. A tenth of it is allowed on average. Default: 0.5."
    add("--tolerance", type=values.amount, default=0.5, metavar="X", help=meaning)
    add("--output-json", metavar="FILE", help="Also write the report here.")


def run(parsed: argparse.Namespace) -> "Comparison":
    import asyncio

    from jaxserve.bench.client import Address
    from jaxserve.bench.compare.prompts import usual_prompts
    from jaxserve.bench.compare.replies import ask, requests_for
    from jaxserve.bench.compare.verdict import Comparison
    from jaxserve.bench.workloads import Job, first_jobs
    from jaxserve.errors import StartupError

    def for_each(flag: str, given: list[str] | None) -> list[str | None]:
        if given and len(given) > 2:
            raise StartupError(f"{flag} is given {len(given)} times, and there are two servers.")
        return [given[0], given[-1]] if given else [None, None]

    keys = map(values.key_or_default, for_each("--api-key", parsed.api_key))
    addresses = [
        Address(url, key, verifies_tls=not parsed.insecure) for url, key in zip(parsed.urls, keys, strict=True)
    ]
    parsed.urls = list(map(str, addresses))  # The report lists the flags, and a password must not be among them.
    if parsed.dataset_path:
        jobs = first_jobs(parsed.dataset_path, parsed.num_prompts, parsed.output_len)
    else:
        jobs = [Job(prompt, parsed.output_len) for prompt in usual_prompts()[: parsed.num_prompts]]
    requests = requests_for(jobs, parsed.backend)
    answers = asyncio.run(ask(addresses, for_each("--model", parsed.model), requests, parsed.max_concurrency))
    return Comparison.of(requests, answers, parsed.tolerance)
