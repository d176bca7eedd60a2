"""A tiny random checkpoint of each family that sees, with a tokenizer, a template and a processor's files.

`python -m tests.tiny_vision FAMILY DIR` writes one.
"""

import json
import sys
from pathlib import Path

import torch
import transformers as hf

from tests.models.tiny_families import _EXPERTS, _GEMMA4_LARGE, _HYBRID, _SIZES, _gemma3, _gemma4, _gemma4_small
from tests.tiny_model import EOS_IDS, _train_tokenizer, randomised

VOCAB_SIZE = 353
IMAGE_ID = 300
"""The first of each family's own tokens, which follow those of the tiny tokenizer."""

_TEXT = _SIZES | {"vocab_size": VOCAB_SIZE}
_SIGHT = {"hidden_size": 48, "intermediate_size": 38}
_SIGLIP = _SIGHT | {"num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 4}
_HALVES = {"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}
_CLIP = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}

_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_IDS = {"image_token_id": 300, "vision_start_token_id": 301, "vision_end_token_id": 302, "video_token_id": 303}
_QWEN_SIGHT = _SIGHT | {"depth": 3, "num_heads": 3, "patch_size": 4, "out_hidden_size": 48}
_QWEN3_SIGHT = _QWEN_SIGHT | {"num_position_embeddings": 25}
_QWEN3_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}


def _qwen3_vl(config_class=hf.Qwen3VLConfig, **changes):
    text = _TEXT | {"num_hidden_layers": 3, "rope_parameters": dict(_QWEN3_ROPE)} | changes
    return config_class(
        text_config=text, vision_config=_QWEN3_SIGHT | {"deepstack_visual_indexes": [0, 1]}, **_QWEN_IDS
    )


def _qwen25_vl():
    text = {key: value for key, value in _TEXT.items() if key != "head_dim"}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 2, 1]}
    sight = _QWEN_SIGHT | {"window_size": 24, "fullatt_block_indexes": [1]}
    return hf.Qwen2_5_VLConfig(text_config=text, vision_config=sight, **_QWEN_IDS)


def _qwen35():
    rope = _QWEN3_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text = _TEXT | _HYBRID | {"rope_parameters": rope}
    return hf.Qwen3_5Config(text_config=text, vision_config=_QWEN3_SIGHT, **_QWEN_IDS)


def _gemma3_with_sight():
    return hf.Gemma3Config(
        text_config=_gemma3(vocab_size=VOCAB_SIZE, sliding_window=7),
        vision_config=_SIGLIP | {"image_size": 24, "vision_use_head": False},
        mm_tokens_per_image=9,
        image_token_index=300,
        boi_token_index=301,
        eoi_token_index=302,
    )


def _gemma4_with_sight(*, is_large):
    """The large ones attend both ways within a picture and standardise it. The small ones clip their products."""
    text = _gemma4_small()
    if is_large:
        text = _gemma4(**_GEMMA4_LARGE, hidden_size_per_layer_input=0, use_bidirectional_attention="vision")
    text.vocab_size = text.vocab_size_per_layer_input = VOCAB_SIZE
    sight = _SIGLIP | {"num_key_value_heads": 3, "head_dim": 16, "position_embedding_size": 256}
    sight |= {"standardize": is_large, "use_clipped_linears": not is_large, "default_output_length": 70}
    ids = {"image_token_id": 300, "boi_token_id": 301, "eoi_token_id": 302}
    return hf.Gemma4Config(text_config=text, vision_config=sight, **ids)


def _gemma4_unified():
    text = _gemma4(hf.Gemma4UnifiedTextConfig, **_GEMMA4_LARGE, vocab_size=VOCAB_SIZE)
    sight = {"patch_size": 4, "mm_embed_dim": 40, "output_proj_dims": 40, "mm_posemb_size": 70}
    ids = {"image_token_id": 300, "boi_token_id": 301, "eoi_token_id": 302}
    return hf.Gemma4UnifiedConfig(text_config=text, vision_config=sight, **ids)


def _mistral3():
    sight = _SIGLIP | {"model_type": "pixtral", "image_size": 64, "hidden_act": "silu"}
    text = hf.MistralConfig(**_TEXT, sliding_window=None)
    return hf.Mistral3Config(text_config=text, vision_config=sight, image_token_index=300, tie_word_embeddings=False)


def _smolvlm():
    sight = _SIGLIP | {"image_size": 16}
    return hf.Idefics3Config(text_config=hf.LlamaConfig(**_TEXT), vision_config=sight, image_token_id=300)


def _qwen_files(processor):
    sizes = {"patch_size": 4, "merge_size": 2, "temporal_patch_size": 2}
    sizes["size"] = {"shortest_edge": 2 * 64, "longest_edge": 96 * 64}
    return {
        "tokens": _QWEN_TOKENS,
        "mark": "<|vision_start|><|image_pad|><|vision_end|>",
        "preprocessor": {"image_processor_type": "Qwen2VLImageProcessor", **sizes, **_CLIP},
        "processor": {"processor_class": processor},
    }


_GEMMA3_FILES = {
    "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "mark": "<start_of_image>",
    "preprocessor": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 24, "width": 24}, **_HALVES},
    "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 9},
}
_GEMMA4_FILES = {
    "tokens": {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"},
    "mark": "<|image|>",
    "preprocessor": {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
    "processor": {"processor_class": "Gemma4Processor", "image_seq_length": 70},
}
_MISTRAL3_FILES = {
    "tokens": ["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    "mark": "[IMG]",
    "preprocessor": {"image_processor_type": "PixtralImageProcessor", "patch_size": 4, "size": {"longest_edge": 64}}
    | _CLIP,
    "processor": {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2}
    | {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
}
_SMOLVLM_FILES = {
    "tokens": [
        *("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"),
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    ],
    "mark": "<image>",
    "preprocessor": {"image_processor_type": "Idefics3ImageProcessor", "do_image_splitting": True, **_HALVES}
    | {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
}

FAMILIES = {
    "qwen3-vl": (_qwen3_vl, _qwen_files("Qwen3VLProcessor")),
    "qwen3-vl-moe": (lambda: _qwen3_vl(hf.Qwen3VLMoeConfig, **_EXPERTS), _qwen_files("Qwen3VLProcessor")),
    "qwen2.5-vl": (_qwen25_vl, _qwen_files("Qwen2_5_VLProcessor")),
    "qwen3.5": (_qwen35, _qwen_files("Qwen3VLProcessor")),
    "gemma3": (_gemma3_with_sight, _GEMMA3_FILES),
    "gemma4": (lambda: _gemma4_with_sight(is_large=True), _GEMMA4_FILES),
    "gemma4-small": (lambda: _gemma4_with_sight(is_large=False), _GEMMA4_FILES),
    "mistral3": (_mistral3, _MISTRAL3_FILES),
    "smolvlm": (_smolvlm, _SMOLVLM_FILES),
}
TOWERS = FAMILIES | {"gemma4-unified": (_gemma4_unified, _GEMMA4_FILES)}
"""With one whose own processor needs torchvision. It resizes as Gemma 4's does."""


def save_tiny_vision(family, folder, *, seed=0):
    """Returns transformers' model."""
    make_config, files = TOWERS[family]

    def make_model(config):
        options = {"attn_implementation": "eager", "experts_implementation": "eager"}
        return hf.AutoModelForImageTextToText.from_config(config, **options)

    model = randomised(make_model, make_config(), seed).eval()
    for name, buffer in model.named_buffers():
        if name.endswith(("std_bias", "std_scale")):
            buffer.normal_(1, 0.2)
        elif name.endswith(("put_min", "put_max")):
            buffer.copy_((1 + torch.rand(())) * (1 if name.endswith("max") else -1))
    model.generation_config = hf.GenerationConfig(eos_token_id=EOS_IDS)
    model.save_pretrained(folder)
    _tokenizer(files["tokens"], files["mark"]).save_pretrained(folder)
    named = {"processor_class": files["processor"]["processor_class"]}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(files["preprocessor"] | named))
    Path(folder, "processor_config.json").write_text(json.dumps(files["processor"]))
    return model


def _tokenizer(tokens, mark):
    template = (
        "{% for message in messages %}<|start|>{{ message.role }}\n"
        "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
        "{% if part.type == 'image' %}" + mark + "{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
        "{% endfor %}{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    backend = _train_tokenizer().backend_tokenizer
    backend.add_special_tokens(list(tokens.values()) if isinstance(tokens, dict) else tokens)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", chat_template=template, extra_special_tokens=tokens
    )


if __name__ == "__main__":
    save_tiny_vision(*sys.argv[1:])
