"""The flags of `jaxserve bench serve`. Each of `vllm bench serve` works, has no effect and says so, or is refused."""

import argparse
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from jaxserve.cli import bench_values as values
from jaxserve.cli.flags import json_object, positive
from jaxserve.errors import StartupError

if TYPE_CHECKING:
    from jaxserve.bench.report import Report

BACKENDS = "openai", "vllm", "openai-chat", "openai-responses", "openai-embeddings", "vllm-rerank"
DATASETS = (
    *("random", "agent", "prefix_repetition", "random-mm", "random-rerank"),
    *("sharegpt", "custom", "spec_bench", "speed_bench", "burstgpt", "timed_trace"),
)
_AS_JSONL = 'Save its requests as JSON lines with "prompt" or "messages", and pass --dataset-name custom.'
REFUSED_DATASETS = {
    "hf custom_image": _AS_JSONL,
    "custom_audio": "jaxserve serves no sound, so measure that with vLLM's own command.",
    "sonnet": "Pass --dataset-name random, with --random-prefix-len for its shared opening.",
}
REFUSED_BACKENDS = {
    "openai-embeddings-chat openai-embeddings-clip openai-embeddings-vlm2vec infinity-embeddings "
    "infinity-embeddings-clip vllm-pooling": "For text, pass --backend openai-embeddings.",
    "openai-audio vllm-systemone openai-decisions": "jaxserve has no such route. Use vLLM's own command.",
}
REFUSED_FLAGS = {
    "--profile": "Start the server with --profile-dir, which traces its steps.",
    "--plot-timeline --plot-dataset-stats": "Pass --save-detailed, and plot its times and lengths.",
    "--use-beam-search": "A beam search has no stream to time. Leave it out.",
}
IDLE_SWITCHES = "--trust-remote-code --no-stream --enable-multimodal-chat --custom-ensure-client-side-data"
IDLE_OPTIONS = """--tokenizer-mode --timeline-itl-thresholds --random-mm-video-encode-fps --bfcl-categories
    --hf-name --hf-subset --hf-split --hf-output-len --blazedit-min-distance --blazedit-max-distance
    --asr-min-audio-len-sec --asr-max-audio-len-sec --sonnet-input-len --sonnet-output-len --sonnet-prefix-len"""
"""Nothing reads these two lists' flags, so a run names any that it is given."""

type Add = Callable[..., Any]


def configure(command: argparse.ArgumentParser) -> None:
    _add_server_flags(command.add_argument_group("Server").add_argument)
    _add_request_flags(command.add_argument_group("Requests").add_argument)
    _add_pace_flags(command.add_argument_group("Pace").add_argument)
    _add_dataset_flags(command.add_argument_group("Named datasets").add_argument)
    _add_result_flags(command.add_argument_group("Results").add_argument)
    hidden = partial(command.add_argument, help=argparse.SUPPRESS)
    hidden("--num-prompt", dest="num_prompts", type=values.count_or_all)
    hidden("--endpoint-type", dest="backend", type=partial(_supported, BACKENDS, REFUSED_BACKENDS))
    _switch(hidden, "--custom-skip-chat-template", dest="skip_chat_template")
    for flag in IDLE_SWITCHES.split():
        _switch(hidden, flag)
    for flag in IDLE_OPTIONS.split():
        hidden(flag)
    for flags, advice in REFUSED_FLAGS.items():
        for flag in flags.split():
            hidden(flag, action=_Refused, nargs=0, const=advice)


def _add_server_flags(add: Add) -> None:
    add("--base-url", metavar="URL", help="Default: http://HOST:PORT.")
    add("--host", help="Default: 127.0.0.1.")
    add("--port", type=positive, metavar="N", help="Default: 8000.")
    backend = partial(_supported, BACKENDS, REFUSED_BACKENDS)
    add("--backend", type=backend, metavar="NAME", help=f"{', '.join(BACKENDS)}. Default: the endpoint's, or openai.")
    add("--endpoint", metavar="PATH", help="Default: the backend's, such as /v1/completions.")
    add("--model", help="The model to ask for. Default: the first that the server lists.")
    add("--served-model-name", metavar="NAME", help="The name to ask for, where that is not --model.")
    add("--api-key", metavar="KEY", help=f"The server's key. {values.KEY_DEFAULT}")
    add("--header", type=values.header, nargs="*", action="extend", metavar="NAME=VALUE", help="For every request.")
    _switch(add, "--insecure", help="Accept any TLS certificate.")
    add("--ready-check-timeout-sec", type=values.amount, metavar="X", help="Wait this long for the server to come up.")


def _add_request_flags(add: Add) -> None:
    for name in "temperature", "top-p", "top-k", "min-p", "frequency-penalty", "presence-penalty", "repetition-penalty":
        kind = int if name == "top-k" else values.number
        add(f"--{name}", type=kind, metavar="X", help="Goes in every request.")
    add("--logprobs", type=values.natural, metavar="N", help="Ask a completion for this many a token.")
    _switch(add, "--ignore-eos", help="Run every request to its full length. Only a named dataset may need this.")
    add("--extra-body", type=json_object, metavar="JSON", help="More fields for every request.")
    add("--lora-modules", nargs="+", metavar="NAME", help="Share the requests among these adapters.")
    add("--lora-assignment", choices=("random", "round-robin"), help="Default: random.")
    add("--request-id-prefix", metavar="TEXT", help="Send this and a number as X-Request-Id.")


def _add_pace_flags(add: Add) -> None:
    add("--max-concurrency", type=positive, metavar="N", help="The most in flight at once. Default: all.")
    add("--request-rate", type=values.rate, metavar="X", help="Arrivals a second. Default: inf, or all at once.")
    add("--burstiness", type=values.rate, metavar="X", help="Below 1 is bursty, and inf even. Default: 1, Poisson.")
    add("--ramp-up-strategy", choices=("linear", "exponential"), help="Raise the rate during the run.")
    add("--ramp-up-start-rps", type=values.rate, metavar="X", help="The rate at the first request.")
    add("--ramp-up-end-rps", type=values.rate, metavar="X", help="The rate at the last request.")
    add("--self-timed", action=argparse.BooleanOptionalAction, help="Keep a timed_trace's own times. Default: True.")
    add("--probe-request-rate", type=values.amount, metavar="X", help="Also time requests of one token, at this rate.")
    add("--num-warmups", type=values.natural, metavar="N", help="Untimed requests like the first. Default: 0.")


def _add_dataset_flags(add: Add) -> None:
    dataset = partial(_supported, DATASETS, REFUSED_DATASETS)
    add("--dataset-name", type=dataset, metavar="NAME", help=f"{', '.join(DATASETS)}.")
    meaning = "Requests. Default: 32, or all of a file; 128 for agent, and 1,000 for any other named dataset."
    add("--num-prompts", type=values.count_or_all, metavar="N", help=meaning)
    add("--seed", type=int, metavar="N", help="Repeat the same random prompts. Default: new ones.")
    for flag, kind, meaning in (
        ("--agent-turns", positive, "Requests in a conversation. Default: 8."),
        ("--random-input-len", positive, "Default: 1,024."),
        ("--random-output-len", positive, "Default: 128."),
        ("--random-prefix-len", values.natural, "More tokens, with which every prompt starts. Default: 0."),
        ("--random-batch-size", positive, "Texts in a request to embed or rerank. Default: 1."),
        ("--random-mm-base-items-per-request", values.natural, "Pictures. Default: 1."),
        ("--prefix-repetition-prefix-len", values.natural, "Default: 256."),
        ("--prefix-repetition-suffix-len", positive, "Default: 256."),
        ("--prefix-repetition-num-prefixes", positive, "Default: 10."),
        ("--prefix-repetition-output-len", positive, "Default: 128."),
        ("--sharegpt-output-len", positive, "Default: that of the recorded reply."),
        ("--custom-output-len", values.length_or_own, "-1 is each line's output_tokens. Default: 256."),
        ("--spec-bench-output-len", positive, "Default: 256."),
        ("--speed-bench-output-len", positive, "Default: 4,096."),
        ("--timed-trace-chunk-hash-size", positive, "Tokens that a hash stands for. Default: 16."),
    ):
        add(flag, type=kind, metavar="N", help=meaning)
    add("--random-range-ratio", type=values.ratios, metavar="X", help='As --range-ratio, or JSON: "input", "output".')
    add("--random-mm-num-mm-items-range-ratio", type=values.ratio, metavar="X", help="Vary the number of pictures.")
    add("--random-mm-limit-mm-per-prompt", type=values.item_limits, metavar="JSON", help='Such as {"image": 3}.')
    add("--random-mm-bucket-config", type=values.picture_sizes, metavar="SIZES", help="Such as {(256, 256, 1): 1.0}.")
    _switch(add, "--no-reranker", help="In random-rerank, the query and each document have the whole length.")
    add("--spec-bench-category", metavar="NAME", help="Default: all.")
    add("--speed-bench-category", metavar="NAME", help="Default: all.")
    add("--speed-bench-dataset-subset", metavar="NAME", help="Default: qualitative.")
    add("--timed-trace-sec-multiplier", type=values.amount, metavar="X", help="Seconds in a unit of time. Default: 1.")
    for name in "timestamp", "input-length", "output-length", "hash-ids":
        add(f"--timed-trace-label-{name}", metavar="NAME", help=f"Default: {name.replace('-', '_')}.")
    _switch(add, "--disable-shuffle", help="Keep a file's order.")
    _switch(add, "--no-oversample", help="Send no request twice, even if the file is too short.")
    add("--tokenizer", metavar="NAME", help="For ShareGPT's lengths and for chat templates. Default: the model's.")
    _switch(add, "--skip-tokenizer-init", help="Count 4 characters as a token, and apply no chat template.")
    _switch(add, "--skip-chat-template", help="Send a file's prompts to completions as they are.")
    add("--chat-template-kwargs", type=json_object, metavar="JSON", help="For a template that is applied here.")


def _add_result_flags(add: Add) -> None:
    meaning = "Of ttft, tpot, itl, e2el, client_queue_time and e2el_including_client_queue. Default: the first three."
    add("--percentile-metrics", type=values.kinds_of_time, metavar="NAME,NAME", help=meaning)
    add("--metric-percentiles", type=values.percentiles, metavar="X,X", help="Default: 99.")
    _switch(add, "--save-result", help="Write the figures as JSON, under vLLM's names.")
    _switch(add, "--save-detailed", help="Also write each request's times, lengths, text and error.")
    _switch(add, "--append-result", help="Add a line to the file.")
    add("--result-dir", metavar="FOLDER", help="Default: the current one.")
    add("--result-filename", metavar="NAME", help="Default: made of the label, load, model and time.")
    add("--label", metavar="TEXT", help="Default: the backend.")
    add("--metadata", type=values.pair, nargs="*", action="extend", metavar="NAME=VALUE", help="Goes in the file.")
    _switch(add, "--disable-tqdm", help="Show no progress bar.")


def _switch(add: Add, flag: str, **settings: Any) -> None:
    add(flag, action="store_true", default=None, **settings)


def _supported(choices: Collection[str], refused: Mapping[str, str], word: str) -> str:
    for words, advice in refused.items():
        if word in words.split():
            raise argparse.ArgumentTypeError(f"{word} is not supported. {advice}")
    return values.one_of(choices, word)


class _Refused(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, _: Any, option_string: Any = None) -> None:
        parser.error(f"{option_string} is not supported. {self.const}")


def run(parsed: argparse.Namespace) -> "Report":
    import asyncio

    from jaxserve.bench.client import Address
    from jaxserve.bench.serve.command import bench_serve
    from jaxserve.bench.serve.given import Given

    given = Given({name: value for name, value in vars(parsed).items() if name not in ("run", "mode", "output_json")})
    if not (url := given.get("base_url")):
        host = given.get("host", default="127.0.0.1")
        if "/" in host:
            raise StartupError("--host is a name or a number. Pass a whole address as --base-url.")
        host = f"[{host}]" if ":" in host and not host.startswith("[") else host
        url = f"http://{host}:{given.get('port', default=8000)}"
    key, headers = values.key_or_default(given.get("api_key")), dict(given.get("header", default=()))
    address = Address(url, key, headers, verifies_tls=not given.get("insecure"))
    parsed.base_url = url
    return asyncio.run(bench_serve(given, address))
