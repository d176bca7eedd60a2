"""Each family's tokens and pixels, beside those of transformers' processor."""

import importlib
import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import transformers as hf
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers.models.gemma4.image_processing_pil_gemma4 import (
    convert_image_to_patches,
    get_aspect_ratio_preserving_size,
)
from transformers.models.idefics3 import image_processing_pil_idefics3 as idefics3
from transformers.models.pixtral import image_processing_pil_pixtral as pixtral
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from jaxserve import InvalidRequestError, StartupError
from jaxserve.engine.admission.pictures import families
from tests.pictures import Front, noise, pixels_of, tiles_of, user
from tests.tiny_vision import FAMILIES

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 9}
MODULES = {"Qwen3VL": "qwen3_vl", "Qwen2_5_VL": "qwen2_5_vl"}


def processor_of(family, folder, monkeypatch):
    """Without its parts for video and sound, which need torchvision."""
    files = FAMILIES[family][1]
    options = dict(files["processor"])
    name = options.pop("processor_class").removesuffix("Processor")
    module = MODULES.get(name, name.lower())
    monkeypatch.setitem(sys.modules, "transformers.models.pixtral.image_processing_pixtral", pixtral)
    kind = getattr(importlib.import_module(f"transformers.models.{module}.processing_{module}"), f"{name}Processor")
    attributes = ["image_processor", "tokenizer"]
    monkeypatch.setattr(kind, "check_argument_for_proper_class", lambda *_: None)
    options |= dict.fromkeys(set(kind.get_attributes()) - set(attributes))
    images = getattr(hf, files["preprocessor"]["image_processor_type"] + "Pil").from_pretrained(folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(folder, pad_token="<|eos|>")
    if family == "gemma4":  # It insists on these.
        tokenizer.audio_token = tokenizer.boa_token = tokenizer.eoa_token = "<|audio|>"
    return kind(image_processor=images, tokenizer=tokenizer, **options)


def assert_same_pixels(family, tiles, expected, images):
    ours = [(pixels_of(tile) * np.array(tile.scale) + tile.shift).transpose(2, 0, 1) for tile in tiles]
    theirs = np.asarray(expected["pixel_values"])
    if family.startswith("qwen"):
        ours, theirs = [np.concatenate([images.patchify(each, 4, 2, 2)[0] for each in ours])], [theirs]
    elif family == "gemma4":
        ours = [convert_image_to_patches(each, 4) for each in ours]
    elif family == "smolvlm":
        [theirs] = theirs
    for mine, padded in zip(ours, theirs, strict=True):
        window = tuple(map(slice, mine.shape))
        np.testing.assert_allclose(mine, padded[window], atol=1e-5)
        assert np.count_nonzero(padded) == np.count_nonzero(padded[window])


@pytest.mark.parametrize(
    ("family", "template", "options"),
    [
        ("qwen3-vl", "qwen3_vl", {}),
        ("qwen3-vl", "qwen3_5_think", {"size": {"shortest_edge": 1024, "longest_edge": 2048}}),
        ("qwen2.5-vl", "qwen2_5_vl", {}),
        ("gemma3", "gemma3", {}),
        ("gemma3", "gemma3", PAN),
        ("gemma4", "gemma4_v10", {}),
        ("gemma4", "gemma4", {"max_soft_tokens": 140}),
        ("mistral3", "mistral_medium_3_5", {}),
        ("mistral3", "mistral_medium_3_5", {"size": {"longest_edge": 40}}),
        ("smolvlm", "smolvlm", {}),
        ("smolvlm", "smolvlm_v2", {"size": {"longest_edge": 50}}),
        ("smolvlm", "smolvlm", {"do_image_splitting": False}),
    ],
)
def test_a_chat_gets_the_processors_tokens_and_pixels(family, template, options, folder_of, monkeypatch):
    source = (TEMPLATES / f"{template}.jinja").read_text()
    processor = processor_of(family, folder_of(family), monkeypatch)
    images = [noise(*size, seed) for seed, size in enumerate([(37, 23), (5, 7), (61, 150), (200, 200)])]
    first, second, third, fourth = ({"type": "image", "image": image} for image in images)
    messages = [
        user(first, "What is this?"),
        {"role": "assistant", "content": [{"type": "text", "text": "Noise."}]},
        user("And ", second, third, " beside\n", fourth),
    ]
    text = processor.tokenizer.apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True, tokenize=False
    )
    expected = processor(text=[text], images=[images], add_special_tokens=False, **options)
    by_request = Front(folder_of(family), template=source, context=8192).chat(*messages, settings=options)
    by_engine = Front(folder_of(family), template=source, context=8192, mm_processor_kwargs=options)
    raw = by_engine.generate({"prompt": text, "multi_modal_data": {"image": images}})
    assert by_request.prompt_token_ids == list(expected["input_ids"][0])
    assert by_request.parts == raw.parts and raw.prompt == text
    assert [token for each in raw.parts for token in each.token_ids] == raw.prompt_token_ids
    assert_same_pixels(family, tiles_of(by_request), expected, processor.image_processor)


sides = st.integers(1, 70) | st.integers(1, 9000)


@settings(max_examples=300)
@given(sides, sides)
def test_at_the_published_settings_any_size_comes_out_as_in_transformers(width, height):
    assume(max(width, height) <= 200 * min(width, height))

    def size_in(family):
        return family.plan(width, height).tiles[0].size[::-1]

    shape_only = np.broadcast_to(0, (3, height, width))
    assert size_in(families.Qwen3()) == smart_resize(height, width, 32, 65536, 16777216)
    assert size_in(families.Qwen25(max_pixels=1003520)) == smart_resize(height, width, 28, 3136, 1003520)
    assert size_in(families.Gemma4()) == get_aspect_ratio_preserving_size(height, width, 16, 280 * 9, 3)
    assert size_in(families.Mistral3()) == pixtral.get_resize_output_image_size(shape_only, 1540, 28, "channels_first")
    assert families.SmolVLM().plan(width, height).resizes[0][::-1] == idefics3.get_resize_output_image_size(
        shape_only, 2048
    )


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3", "gemma4", "gemma4-unified", "mistral3", "smolvlm"])
def test_the_thinnest_pictures_are_taken_within_the_towers_limit(family, folder_of):
    front = Front(folder_of(family), most_tokens=96)
    for size in (1, 1), (5000, 1), (1, 5000):
        tiles = tiles_of(front.chat(user({"image_pil": noise(*size)})))
        assert tiles and all(0 < tile.num_placeholders <= 96 for tile in tiles)


@pytest.mark.parametrize("family", ["qwen3-vl", "mistral3"])
def test_a_picture_that_the_context_could_never_hold_is_scaled_to_half_of_it(family, folder_of):
    [tile] = tiles_of(Front(folder_of(family), context=64, most_tokens=64).chat(user({"image_pil": noise(99, 99)})))
    assert tile.num_placeholders == 25


@pytest.mark.parametrize("family", [families.Qwen3, families.Gemma4, families.Mistral3, families.SmolVLM])
def test_low_detail_costs_a_few_hundred_tokens_at_most(family):
    def cost(settings):
        return sum(tile.columns * tile.rows for tile in settings.plan(4032, 3024).tiles)

    assert cost(family().in_low_detail()) <= min(300, cost(family()) // 3)


def test_settings_that_cannot_be_used_are_named(folder_of, qwen, caplog):
    message = user({"image_pil": noise(9, 9)})
    for wrong, cause in [({"fps": 2}, "cannot set 'fps'"), ({"max_pixels": 0}, "max_pixels"), ({"size": 3}, "size")]:
        with pytest.raises(InvalidRequestError, match=cause):
            qwen.chat(message, settings=wrong)
    with pytest.raises(InvalidRequestError, match="takes 70 for a picture"):
        Front(folder_of("gemma4"), most_tokens=70).chat(message, settings={"max_soft_tokens": 280})
    with pytest.raises(StartupError, match="max_soft_tokens"):
        Front(folder_of("gemma4"), mm_processor_kwargs={"max_soft_tokens": 100})
    front = Front(folder_of("qwen3-vl"), mm_processor_kwargs={"fps": 2, "images_kwargs": {"min_pixels": 1024}})
    assert "'fps' has no effect" in caplog.text and tiles_of(front.chat(message))[0].num_placeholders == 16
