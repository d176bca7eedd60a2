"""A small model that has really learnt to see."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from jaxserve import LLM
from jaxserve.bench.figures.pictures import SEER
from tests.engines import greedy
from tests.pictures import part, user

QUESTION = "What word is written in this picture?"
SMALL = {"max_num_batched_tokens": 64, "max_num_seqs": 1, "max_model_len": 512, "standby_core": False}


@pytest.mark.exhaustive
@pytest.mark.usefixtures("quick_cores")
@pytest.mark.parametrize("name", [SEER, "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"])
def test_it_reads_a_sign_with_the_logprobs_of_transformers(name):
    sign = Image.new("RGB", (400, 300), "yellow")
    ImageDraw.Draw(sign).text((200, 150), "OTTER", "blue", ImageFont.load_default(90), anchor="mm")
    with LLM(name, dtype="float32", mm_processor_kwargs={"do_image_splitting": False}, **SMALL) as llm:
        [output] = llm.chat([user(part(sign), QUESTION)], greedy(16, logprobs=0, ignore_eos=False))
    [choice] = output.outputs
    assert "otter" in choice.text.lower()

    images = AutoProcessor.from_pretrained(SEER).image_processor(
        [[sign]], do_image_splitting=False, return_tensors="pt"
    )
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([output.prompt_token_ids + choice.token_ids]), **images).logits
    expected = logits[0, len(output.prompt_token_ids) - 1 : -1].log_softmax(-1).max(-1).values
    got = [entry[token].logprob for token, entry in zip(choice.token_ids, choice.logprobs, strict=True)]
    np.testing.assert_allclose(got, expected, atol=1e-3)
