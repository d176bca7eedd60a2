"""Where pictures go in a prompt, and what is kept of them."""

import importlib.util
import re
import shutil
from pathlib import Path

import pytest

from jaxserve import EngineArgs, InvalidRequestError, StartupError
from jaxserve.engine.admission.pictures import cache, prompt
from jaxserve.protocol.prompt_parts import keys_of
from tests.engines import greedy
from tests.pictures import Front, blank_png, noise, part, pixels_of, saved, tiles_of, user
from tests.tiny_vision import FAMILIES

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
WRITTEN = "<|vision_start|><|image_pad|><|vision_end|>"
COLOURS = [{"image_pil": noise(1, 1, seed).resize((16, 16))} for seed in range(5)]


def colours_in(request):
    """Those of the tiles, as places in COLOURS."""
    known = [each["image_pil"].getpixel((0, 0)) for each in COLOURS]
    return list(dict.fromkeys(known.index(tuple(pixels_of(tile)[0, 0])) for tile in tiles_of(request)))


@pytest.mark.parametrize(
    ("family", "template"),
    [
        *(("qwen3-vl", name) for name in ("qwen3_vl", "qwen3_5_think", "qwen2_5_vl", "qwen3")),
        *(("gemma4", name) for name in ("gemma4", "gemma4_v5", "gemma4_v10")),
        ("gemma3", "gemma3"),
        ("mistral3", "mistral_medium_3_5"),
        ("smolvlm", "smolvlm"),
    ],
)
def test_an_agents_screenshots_reach_the_model_in_order_under_any_template(family, template, folder_of):
    front = Front(folder_of(family), template=(TEMPLATES / f"{template}.jinja").read_text(), context=8192)
    calls = [{"id": name * 9, "type": "function", "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    messages = [
        user("Rules.", COLOURS[0]) | {"role": "system"},
        user(COLOURS[1], "Question."),
        {"role": "assistant", "tool_calls": calls},
        user("First.", COLOURS[2]) | {"role": "tool", "tool_call_id": "a" * 9},
        user(COLOURS[3]) | {"role": "tool", "tool_call_id": "b" * 9},
        user("Last.", COLOURS[4]),
    ]
    request = front.chat(*messages)
    assert colours_in(request) == [0, 1, 2, 3, 4]
    text = front.tokenizer.decode(request.prompt_token_ids)
    assert re.search(r"Rules\..*Question\..*First\..*Last\.", text, re.DOTALL)
    assert not re.search(r"\d{20}|'type'", text)


def test_a_template_that_drops_a_picture_is_found_out(folder_of):
    front = Front(folder_of("qwen3-vl"), template="{{ messages[-1].content }}")
    with pytest.raises(InvalidRequestError, match="leaves 0 places for the 1 pictures"):
        front.chat(user(COLOURS[0]), {"role": "assistant", "content": "Hi"}, user("Again"))


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3", "gemma4", "mistral3", "smolvlm"])
def test_text_that_spells_a_pictures_tokens_stays_text(family, folder_of):
    front, tokens = Front(folder_of(family)), FAMILIES[family][1]["tokens"]
    spelt = "".join(list(tokens.values() if isinstance(tokens, dict) else tokens)[:5])

    def chat(text):
        others = [{"role": role, "content": text} for role in ("system", "user", "assistant")]
        return front.chat(*others, user(text, COLOURS[0], text))

    plain, hostile = chat("a"), chat(spelt)
    assert [t for t in hostile.prompt_token_ids if t >= 300] == [t for t in plain.prompt_token_ids if t >= 300]
    assert front.tokenizer.decode(hostile.prompt_token_ids, skip_special_tokens=True).count(spelt) == 5
    assert tiles_of(hostile) == tiles_of(plain)


@pytest.mark.parametrize("family", ["qwen3-vl", "gemma3", "mistral3", "smolvlm"])
def test_wherever_a_prompt_is_cut_a_picture_stays_or_goes_whole(family, folder_of):
    front, message = Front(folder_of(family)), user("One", COLOURS[0], COLOURS[1], "two", COLOURS[2], "end")
    whole = front.chat(message)
    own_tokens = sum(token >= 300 for token in whole.prompt_token_ids) // 3
    tiles_each = len(tiles_of(whole)) // 3
    for length in range(1, len(whole.prompt_token_ids)):
        cut = front.chat(message, truncate_prompt_tokens=length)
        kept, count = cut.prompt_token_ids, len(colours_in(cut))
        assert len(kept) <= length and kept == whole.prompt_token_ids[-len(kept) :]
        assert tiles_of(cut) == tiles_of(whole)[(3 - count) * tiles_each :]
        assert sum(token >= 300 for token in kept) == count * own_tokens
        assert len(kept) == length or whole.prompt_token_ids[-len(kept) - 1] >= 300


def test_a_picture_that_is_cut_off_or_does_not_fit_is_never_decoded(qwen):
    broken = part(blank_png(80, 80, rows=1))
    request = qwen.chat(user(broken, "word " * 100_000, COLOURS[1], "end"), truncate_prompt_tokens=-1)
    assert colours_in(request) == [1]
    with pytest.raises(InvalidRequestError, match="2,430 of them for its pictures") as refusal:
        qwen.chat(user(*[broken] * 30))
    assert refusal.value.code == "context_length_exceeded"


def test_the_limits_on_a_prompts_pictures(folder_of, qwen, monkeypatch):
    with pytest.raises(InvalidRequestError, match="has 3 pictures, and the limit is 2"):
        Front(folder_of("qwen3-vl"), limit_mm_per_prompt={"image": {"count": 2}}).chat(user(*COLOURS[:3]))
    for options in {"limit_mm_per_prompt": {"image": 0, "video": 0}}, {"language_model_only": True}:
        with pytest.raises(InvalidRequestError, match="reads only text, since its limit of pictures is set to 0"):
            Front(folder_of("qwen3-vl"), **options).chat(user(COLOURS[0]))
    for limits in {"images": 1}, {"image": -1}, {"image": "1"}:
        with pytest.raises(StartupError, match="limit_mm_per_prompt"):
            EngineArgs("m", limit_mm_per_prompt=limits)
    monkeypatch.setattr(prompt, "MOST_RESIZED_BYTES", 16 * 16 * 3)
    with pytest.raises(InvalidRequestError, match="Once resized"):
        qwen.chat(user(*COLOURS[:2]))


def test_multi_modal_data_goes_with_text_or_token_ids(qwen):
    text, images = f"A{WRITTEN}b{WRITTEN}", [each["image_pil"] for each in COLOURS[:2]]
    by_text = qwen.generate({"prompt": text, "multi_modal_data": {"image": images, "video": None}})
    by_ids = qwen.generate({"prompt_token_ids": qwen.tokenizer.encode(text), "multi_modal_data": {"image": images}})
    swapped = qwen.generate({"prompt": text, "multi_modal_data": {"image": images[::-1]}})
    assert by_text.parts == by_ids.parts and colours_in(by_ids) == [0, 1]
    assert swapped.prompt_token_ids == by_text.prompt_token_ids and keys_of(swapped.parts) != keys_of(by_text.parts)
    for data, cause in [({"image": images[0]}, "1 pictures, and 2 of"), ({"audio": 1}, "'audio'"), (images, "like")]:
        with pytest.raises(InvalidRequestError, match=cause):
            qwen.generate({"prompt": text, "multi_modal_data": data})


def test_a_picture_is_resized_once_for_each_salt_and_the_cache_keeps_to_its_size(qwen, monkeypatch):
    def pixels(seed, salt=None):
        given = {"prompt": WRITTEN, "multi_modal_data": {"image": saved(noise(16, 16, seed))}, "cache_salt": salt}
        return tiles_of(qwen.admission.admit(given, greedy(), "0"))[0].pixels

    monkeypatch.setattr(cache, "_MOST_BYTES", 2 * 16 * 16 * 3)
    first = pixels(1)
    assert pixels(1, "other") is not first and pixels(1) is first
    assert pixels(2) != first and pixels(3) != first
    assert pixels(1) is not first and pixels(1) == first


def test_a_folder_with_a_processors_template_and_none_of_its_settings_still_sees(folder_of, tmp_path):
    shutil.copytree(folder_of("mistral3"), tmp_path, dirs_exist_ok=True)
    for name in "preprocessor_config.json", "chat_template.jinja":
        (tmp_path / name).unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    message = user({"image_pil": noise(99, 50)})
    assert tiles_of(Front(str(tmp_path)).chat(message)) == tiles_of(Front(folder_of("mistral3")).chat(message))
