"""Prompts with pictures, a bare core to run them on, and transformers' logprobs for them."""

from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch
import transformers as hf
from msgspec.structs import replace
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from jaxserve.protocol.messages import Add, Sampling, SequenceState, pack_bias
from jaxserve.protocol.prompt_parts import Picture, Tokens, token_ids_of
from jaxserve.runtime.scheduling.scheduler import Scheduler
from tests.engines import random_prompts
from tests.tiny_vision import IMAGE_ID

MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.3, 0.25, 0.2])


def text(length, seed=0):
    return Tokens(*random_prompts(length, seed=seed))


def picture(device, rows, columns, *, seed=0, has_breaks=False):
    """Of so many tokens, unless the tower takes only one size."""
    tower = device.limits.tower
    rows, columns = tower.side or rows, tower.side or columns
    shape = rows * tower.token_pixels, columns * tower.token_pixels, 3
    pixels = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    token_ids = ([IMAGE_ID] * columns + [IMAGE_ID + 1] * has_breaks) * rows
    return Picture.of(pixels, token_ids, 1 / 255 / STD, -MEAN / STD)


@dataclass
class Outcome:
    tokens: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    cached: int = 0
    error: str | None = None


class BareCore:
    """Plans each step while the one before is in flight, as the core does."""

    def __init__(self, device):
        self.device = device
        self.scheduler = Scheduler(device.limits)
        self.pictures_encoded = self.drafts = 0
        self._ids = count()

    def run(self, prompts, *, scores_prompts=False, max_tokens=4, **sampling):
        outcomes = {}
        for prompt, number in zip(prompts, self._ids, strict=False):
            outcomes[number] = Outcome()
            state = SequenceState(id=number, noise_key=0, prompt_logprobs=0 if scores_prompts else None)
            options = Sampling(max_tokens=max_tokens, knobs={"temperature": 0}, logprobs=0, **sampling)
            options = replace(options, logit_bias=pack_bias({IMAGE_ID: -100}))  # transformers would want a picture.
            self.scheduler.add(Add(prompt, options, [state]))
        in_flight = None
        while (step := self.scheduler.plan()) or in_flight:
            forward = step and self.device.runner.forward(step.plan)
            following = step and (step, forward.sample(None), forward.drafts)
            if in_flight:
                self._take_in(outcomes, *in_flight)
            in_flight = following
        self.scheduler.check_idle()
        return list(outcomes.values())

    def _take_in(self, outcomes, step, fetch, drafts):
        result = fetch()
        result.drafts.update(drafts())
        *failures, report = self.scheduler.finish(step, result)
        self.pictures_encoded += report.pictures_encoded
        self.drafts += len(report.drafts)
        for failure in failures:
            outcomes[failure.id].error = failure.reason
        for number, _, cached in report.admitted:
            outcomes[number].cached = cached
        for number, _, scores in report.prompt_scores:
            outcomes[number].prompt_logprobs += [each.logprob for each in scores]
        for place, (number, token) in enumerate(zip(report.ids, report.tokens, strict=True)):
            outcomes[number].tokens.append(token)
            outcomes[number].logprobs.append(report.scores[place].logprob)


@torch.no_grad()
def expected_logprobs(model, prompt, output):
    """transformers', of every token but the first."""
    ids = torch.tensor([token_ids_of(prompt) + output])
    pictures = [part for part in prompt if isinstance(part, Picture)]
    inputs = _picture_inputs(model.config, pictures, (ids == IMAGE_ID).long()) if pictures else {}
    logprobs = model(input_ids=ids, **inputs).logits[0, :-1].log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0].numpy()


def assert_as_in_transformers(model, prompts, outcomes):
    for prompt, outcome in zip(prompts, outcomes, strict=True):
        assert outcome.error is None
        expected = expected_logprobs(model, prompt, outcome.tokens)
        got = outcome.prompt_logprobs + outcome.logprobs
        assert len(got) == (len(expected) if outcome.prompt_logprobs else len(outcome.tokens)) > 0
        np.testing.assert_allclose(got, expected[-len(got) :], atol=1e-3, rtol=0)


def _picture_inputs(config, pictures, is_picture):
    arrays = [np.frombuffer(each.pixels, np.uint8).reshape(each.height, each.width, 3) for each in pictures]
    options = {"do_resize": False, "do_normalize": True, "image_mean": tuple(MEAN), "image_std": tuple(STD)}
    options |= {"images": list(map(Image.fromarray, arrays)), "patch_size": 4, "return_tensors": "pt"}
    if config.model_type.startswith("qwen"):
        return {**Qwen2VLImageProcessorPil()(**options), "mm_token_type_ids": is_picture}
    if config.model_type == "gemma4":
        made = Gemma4ImageProcessorPil()(**options, max_soft_tokens=70)
        return {name: made[name] for name in ("pixel_values", "image_position_ids")} | {"mm_token_type_ids": is_picture}
    if config.model_type == "gemma4_unified":
        made = Gemma4ImageProcessorPil()(**options | {"patch_size": 12}, pooling_kernel_size=1, max_soft_tokens=70)
        # These are the masks that `generate` makes. Left to itself, `forward` makes others.
        blank = torch.zeros(*is_picture.shape, 1)
        masks = hf.Gemma4UnifiedForConditionalGeneration.create_masks_for_generate(
            config, blank, None, None, torch.arange(blank.shape[1])[None], mm_token_type_ids=is_picture
        )
        return {name: made[name] for name in ("pixel_values", "image_position_ids")} | {"attention_mask": masks}
    sizes = np.array([array.shape[:2] for array in arrays])
    pixels = torch.zeros(len(arrays), 3, *sizes.max(0))
    for padded, array in zip(pixels, arrays, strict=True):
        padded[:, : array.shape[0], : array.shape[1]] = torch.tensor((array / 255 - MEAN) / STD).permute(2, 0, 1)
    return {
        "gemma3": {"pixel_values": pixels, "token_type_ids": is_picture},
        "mistral3": {"pixel_values": pixels, "image_sizes": torch.tensor(sizes)},
        "idefics3": {"pixel_values": pixels[None]},
    }[config.model_type]
