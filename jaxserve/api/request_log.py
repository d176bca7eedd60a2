"""The lines that --enable-log-requests and --enable-log-outputs add to the log."""

import dataclasses
import logging

from jaxserve.api.http import request_id
from jaxserve.engine.requests.request import Request
from jaxserve.sampling_params import SamplingParams
from jaxserve.telemetry.logs import log_fields

logger = logging.getLogger("jaxserve.requests")

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(SamplingParams)}


def log_start(request: Request, place: int) -> None:
    """Only numbers and switches are shown, since a stop string or a schema is a user's text, as a prompt is."""
    sampling = request.sampling
    fields = {
        "id": request_id.current(),
        "prompt_index": place,
        "prompt_tokens": len(request.prompt_token_ids),
        "adapter": sampling.adapter and sampling.adapter.name,
        "priority": request.priority or None,
        "has_grammar": bool(sampling.grammar) or None,
        "temperature": request.params.temperature,
    }
    for name, default in _DEFAULTS.items():
        value = getattr(request.params, name)
        if isinstance(value, int | float) and value != default:
            fields[name] = value
    log_fields(logger, logging.INFO, "Request", fields | {"max_tokens": sampling.max_tokens})


def log_outputs(request: Request, place: int, most_letters: int | None) -> None:
    for choice in request.choices:
        fields = {
            "id": request_id.current(),
            "prompt_index": place,
            "choice": choice.index,
            "finish": choice.finish_reason or "abort",
            "output_tokens": len(choice.tokens),
            "text": "".join(choice.pieces)[: choice.num_letters][:most_letters],
        }
        log_fields(logger, logging.INFO, "Output", fields)
