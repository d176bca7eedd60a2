"""A tiny random Llama, saved by transformers itself. `python -m tests.tiny_model DIR` writes one."""

import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import GenerationConfig, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 301  # Divisible by no number of devices.
EOS_IDS = [0, 2]
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_CORPUS = "the quick brown fox jumps over the lazy dog while an otter sleeps in the river, café naïve 🦜 " * 4


def save_tiny_model(folder, *, shard_size="1GB", seed=0, **overrides):
    sizes = {"hidden_size": 48, "intermediate_size": 70, "num_hidden_layers": 2, "head_dim": 16}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=VOCAB_SIZE, **sizes | heads | {"max_position_embeddings": 512} | overrides)
    model = randomised(LlamaForCausalLM, config, seed)
    model.generation_config = GenerationConfig(eos_token_id=EOS_IDS)
    model.save_pretrained(folder, max_shard_size=shard_size)
    _train_tokenizer().save_pretrained(folder)
    return str(folder)


def randomised(make_model, config, seed=0):
    torch.manual_seed(seed)
    model = make_model(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # transformers starts norms at one and biases at zero.
            parameter.normal_(float("norm" in name or "ln_" in name), 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):  # Weights that no gradient trains.
                buffer.add_(0.2 * torch.randn_like(buffer))
    return model


def _train_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE - 1,  # Real models, too, have ids that their tokenizer lacks.
        special_tokens=["<|eos|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([_CORPUS], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|eos|>", chat_template=TEMPLATE)


if __name__ == "__main__":
    save_tiny_model(sys.argv[1])
