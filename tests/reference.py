"""transformers, in float32, as the judge of the engine's outputs."""

from functools import cached_property

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Reference:
    def __init__(self, model):
        """`model` is a name, a folder, or a model of transformers'."""
        is_loaded = isinstance(model, torch.nn.Module)
        self.model = (model if is_loaded else AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)).eval()

    @cached_property
    def tokenizer(self):
        return AutoTokenizer.from_pretrained(self.model.name_or_path)

    @torch.no_grad()
    def logprobs(self, tokens):
        """Row i is the distribution of the token that follows tokens[i]."""
        return self.model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()

    @torch.no_grad()
    def embedding(self, tokens, dimensions=None):
        last = self.model.base_model(torch.tensor([tokens])).last_hidden_state[0, -1, :dimensions]
        return torch.nn.functional.normalize(last, dim=0).numpy()

    def generate(self, prompt, max_tokens, **options):
        output = self.model.generate(
            torch.tensor([prompt]),
            max_new_tokens=max_tokens,
            do_sample=False,
            eos_token_id=-1,
            pad_token_id=0,
            **options,
        )
        return output[0, len(prompt) :].tolist()

    def errors(self, output):
        """How far each logprob in a RequestOutput, the prompt's included, is from transformers'."""
        errors = []
        for choice in output.outputs:
            expected = self.logprobs(output.prompt_token_ids + choice.token_ids)
            reported = (output.prompt_logprobs or [None] * len(output.prompt_token_ids))[1:] + choice.logprobs
            assert len(reported) == len(expected) - 1
            for row, entries in zip(expected, reported, strict=False):
                errors += [abs(row[token] - entry.logprob) for token, entry in (entries or {}).items()]
        return np.array(errors)

    def assert_greedy(self, output):
        """Every token is the one that transformers would choose, and every logprob is within 1e-3."""
        assert output.error is None
        for choice in output.outputs:
            expected = self.logprobs(output.prompt_token_ids + choice.token_ids)[len(output.prompt_token_ids) - 1 : -1]
            assert choice.token_ids
            assert choice.token_ids == expected.argmax(-1).tolist()
        if output.outputs[0].logprobs is not None:
            assert self.errors(output).max() < 1e-3
