"""A beam search's result in vLLM's form, in which each sequence begins with the prompt."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxserve.outputs import Logprob, RequestOutput


@dataclass(kw_only=True)
class BeamSearchSequence:
    tokens: list[int]
    text: str | None
    """None without a tokenizer."""
    logprobs: list[dict[int, Logprob]]
    """For each token after the prompt."""
    cum_logprob: float
    finish_reason: str | None
    stop_reason: int | str | None


class BeamSearchOutput:
    def __init__(self, output: RequestOutput, decode: Callable[[list[int]], str] | None) -> None:
        self.error = output.error
        """Why this prompt of a batch was refused or failed."""
        self._output, self._decode = output, decode

    @property
    def sequences(self) -> list[BeamSearchSequence]:
        """Best first. A constraint may allow fewer than the width. Raises `error`, if there is one."""
        sequences = []
        for choice in {tuple(choice.token_ids): choice for choice in self._output.outputs}.values():
            tokens = self._output.prompt_token_ids + choice.token_ids
            sequence = BeamSearchSequence(
                tokens=tokens,
                text=self._decode(tokens) if self._decode else None,
                logprobs=choice.logprobs or [],
                cum_logprob=choice.cumulative_logprob or 0.0,
                finish_reason=choice.finish_reason,
                stop_reason=choice.stop_reason,
            )
            sequences.append(sequence)
        return sequences
