"""What a call will cost the front, in bytes, worked out before any of it is spent.

That is the memory that it can come to hold, and the bytes of its reply that merely repeat. The rest of a reply is
paced by the model, which takes far longer over each token than the front does.
"""

from dataclasses import dataclass

from jaxserve.api.call import Call
from jaxserve.engine.admission.admission import Admission
from jaxserve.engine.requests.request import BYTES_PER_TOKEN
from jaxserve.engine.requests.scores import bytes_per_position
from jaxserve.protocol.messages import CoreInfo

BYTES_PER_CALL = 16 * 1024
_BYTES_PER_REQUEST = 2048
_BYTES_PER_CHOICE = 1536
_BYTES_PER_PROMPT_TOKEN = 8
_BYTES_PER_STOP = 2048
"""In the automaton."""
_WRITTEN_BYTES_PER_LOGPROB = 64
_COPIES_OF_A_BEAM = 3
"""Live, extended and ended."""


@dataclass(frozen=True, kw_only=True)
class Price:
    memory: int
    num_sequences: int
    cause: str
    """What the largest part of it is for."""
    param: str | None


def price_of(call: Call | None, kept: int, *, admission: Admission, info: CoreInfo, window: int) -> Price:
    """`kept` is the measured size of what was read from the body. `window` is that of `Context`."""
    parts: dict[tuple[str, str | None], int] = {("what its body holds", None): BYTES_PER_CALL + kept}
    if call:
        parts |= _parts(call, admission, info, window)
        for picture in call.pictures:  # Those that the front has cached are not among what was measured.
            parts["what its body holds", None] -= picture.num_bytes if picture.tiles else 0
            parts["its pictures", None] = parts.get(("its pictures", None), 0) + picture.num_bytes
    cause, param = max(parts, key=parts.__getitem__)
    num_sequences = call.num_sequences if call else 0
    return Price(memory=sum(parts.values()), num_sequences=num_sequences, cause=cause, param=param)


def _parts(call: Call, admission: Admission, info: CoreInfo, window: int) -> dict[tuple[str, str | None], int]:
    params, sampling = call.settings.params, call.settings.sampling
    num_prompts = len(call.prompts)
    prompt_tokens = call.num_prompt_tokens
    output_tokens = params.n * sum(admission.max_tokens(prompt, call.settings) for prompt in call.prompts)
    stops = params.stop or ()
    grammar = sampling.grammar.lark if sampling.grammar else ""
    bans = len(sampling.allowed_ids) + 4 * sum(map(len, sampling.bad_words))
    repeats = params.n - 1 if call.choices_repeat_prompt else 0

    parts: dict[tuple[str, str | None], int] = {
        ("its prompts", None): num_prompts * _BYTES_PER_REQUEST + prompt_tokens * _BYTES_PER_PROMPT_TOKEN,
        ("the output that max_tokens allows in all its choices", "max_tokens"): output_tokens * BYTES_PER_TOKEN,
        ("its choices", "n"): call.num_sequences * _BYTES_PER_CHOICE,
        # Two more copies for searching, and what each choice may hold back, at four bytes a letter.
        ("its stop strings", "stop"): sum(_BYTES_PER_STOP + 8 * len(stop) for stop in stops),
        ("the logit_bias, the bans or the grammar that goes with each prompt", None): min(num_prompts, window)
        * (len(sampling.logit_bias) + bans + len(grammar)),
        ("the prompt that each choice repeats", "n"): repeats
        * sum(len(prompt.text or "") + 8 * len(prompt.token_ids) for prompt in call.prompts),
    }
    if call.settings.length_penalty is not None:
        each = BYTES_PER_TOKEN + (0 if params.logprobs is None else bytes_per_position(params.logprobs))
        parts["the beams that max_tokens allows", "max_tokens"] = output_tokens * _COPIES_OF_A_BEAM * each
    if sampling.embeds:
        parts["a vector for each input", None] = num_prompts * 4 * info.hidden_size
    if params.logprobs is not None:
        size = output_tokens * bytes_per_position(params.logprobs)
        parts["the logprobs of all the tokens that max_tokens allows", "logprobs"] = size
    if params.prompt_logprobs is not None:
        written = repeats * (1 + params.prompt_logprobs) * _WRITTEN_BYTES_PER_LOGPROB
        size = prompt_tokens * (bytes_per_position(params.prompt_logprobs) + written)
        cause = "the prompt's logprobs, which each choice repeats" if repeats else "its prompts' logprobs"
        parts[cause, "logprobs"] = size
    return parts
