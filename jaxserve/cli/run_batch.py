"""Answer a file of requests in OpenAI's batch format. Run again after a stop, it carries on where it was."""

import argparse
from dataclasses import field, fields, make_dataclass

from jaxserve.cli.flags import add_flags, engine_args, given_options
from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.errors import StartupError

USAGE = "jaxserve run-batch -i IN.jsonl -o OUT.jsonl --model MODEL [options]"

# Of the server's options, those that bear on an answer.
_AnswerArgs = make_dataclass(
    "_AnswerArgs",
    [
        (option.name, option.type, field(default=option.default, metadata=option.metadata))
        for option in fields(ServerArgs)
        if option.name in ("served_model_name", "lora_modules") or option.metadata["group"] == "Tools and reasoning"
    ],
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--input-file", required=True, metavar="FILE", help="The requests, one a line.")
    parser.add_argument(
        "-o", "--output-file", required=True, metavar="FILE", help="The results. Answers that it has already are kept."
    )
    add_flags(parser, _AnswerArgs)
    add_flags(parser, EngineArgs)


def run(parsed: argparse.Namespace) -> int:
    args = engine_args(parsed), ServerArgs(**given_options(parsed, _AnswerArgs))
    if any(path.startswith(("http://", "https://")) for path in (parsed.input_file, parsed.output_file)):
        raise StartupError(
            "run-batch takes files, and not URLs. Download the input first, and upload the output after."
        )
    from jaxserve.api.batch.job import run_job

    return run_job(parsed.input_file, parsed.output_file, *args)
