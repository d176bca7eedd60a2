"""EAGLE-3 as published, built of transformers' own layers. It has no cache, and computes every draft from the start."""

import json
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from tests.tiny_model import randomised

LAYER = {"intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


class EagleHead(nn.Module):
    """`depths` says how many of the target's layers have run at each tap. `variant` holds the flags of speculators."""

    def __init__(self, target, depths, *, known_ids=None, model_type="llama", layer=LAYER, **variant):
        super().__init__()
        self.targets = [target.eval()]  # In a list, so that its weights are not the head's.
        self.depths = depths
        self.known_ids = known_ids or list(range(target.config.vocab_size))
        self.variant = variant
        sizes = {"hidden_size": target.config.hidden_size, "vocab_size": target.config.vocab_size} | layer
        self.config = hf.AutoConfig.for_model(model_type, num_hidden_layers=1, **sizes)
        self.config._attn_implementation = "eager"
        randomised(self._build, self.config, seed=1)

    def _build(self, config):
        size, target_size = config.hidden_size, self.targets[0].config.hidden_size
        joined_size = len(self.depths) * target_size
        self.fc = nn.Linear(joined_size, size, bias=False)
        if self.variant.get("norm_before_fc"):
            self.input_norm = llama.LlamaRMSNorm(joined_size)
        if self.variant.get("fc_norm"):
            self.fc_norm = nn.ModuleList(llama.LlamaRMSNorm(target_size) for _ in self.depths)
        if size != target_size:
            self.embed_tokens = nn.Embedding(config.vocab_size, size)
        layer_class = qwen3.Qwen3DecoderLayer if config.model_type == "qwen3" else llama.LlamaDecoderLayer
        self.midlayer = layer_class(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(size)
        for name in "q_proj", "k_proj", "v_proj":
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * size, outputs, bias=config.attention_bias))
        self.norm = llama.LlamaRMSNorm(size)
        self.lm_head = nn.Linear(size, len(self.known_ids), bias=False)
        self.rotary_emb = llama.LlamaRotaryEmbedding(config)
        return self

    def save_as_specforge(self, folder, *, without=(), **keys):
        config = self.config.to_diff_dict() | {"architectures": ["LlamaForCausalLMEagle3"]}
        tensors = {name: tensor for name, tensor in self._tensors().items() if name not in without}
        return self._save(folder, config | keys, tensors)

    def save_as_speculators(self, folder):
        """It has a copy of the target's embedding, unless it has one of its own."""
        config = {
            "architectures": ["Eagle3Speculator"],
            "speculators_model_type": "eagle3",
            "transformer_layer_config": self.config.to_diff_dict(),
            "eagle_aux_hidden_state_layer_ids": self.depths,
            "target_hidden_size": self.targets[0].config.hidden_size,
        }
        tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in self._tensors().items()}
        return self._save(folder, config, tensors | {"embed_tokens.weight": self._embedding().data.clone()})

    def _tensors(self):
        ids = torch.tensor(self.known_ids)
        is_known = torch.isin(torch.arange(self.config.vocab_size), ids)
        return self.state_dict() | {"d2t": ids - torch.arange(len(ids)), "t2d": is_known}

    def _save(self, folder, config, tensors):
        Path(folder).mkdir(exist_ok=True)
        config = {"draft_vocab_size": len(self.known_ids)} | self.variant | config
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(tensors, f"{folder}/model.safetensors")
        return {"method": "eagle3", "model": str(folder)}

    @torch.no_grad()
    def drafts(self, tokens, count, window=None):
        """The greedy guesses at what follows `tokens`."""
        tokens = list(tokens)
        states = self._fuse(self._tap(tokens[:-1]))
        for _ in range(count):
            output = self._layer(self._embedding()[tokens[1:]], states, window)[-1:]
            normed = self.norm(output)
            tokens.append(self.known_ids[self.lm_head(normed).argmax()])
            states = torch.cat([states, normed if self.variant.get("norm_output") else output])
        return tokens[-count:]

    def _embedding(self):
        return getattr(self, "embed_tokens", self.targets[0].get_input_embeddings()).weight

    def _tap(self, tokens):
        decoder = self.targets[0].base_model
        last_norm = decoder.norm if hasattr(decoder, "norm") else decoder.ln_f
        unnormed = []  # transformers reports the last layer's output only after the norm.
        with last_norm.register_forward_pre_hook(lambda _, inputs: unnormed.append(inputs[0])):
            states = decoder(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        states = [*states[:-1], *unnormed]
        return [states[depth][0] for depth in self.depths]

    def _fuse(self, taps):
        if self.variant.get("fc_norm"):
            taps = [norm(tap) for norm, tap in zip(self.fc_norm, taps, strict=True)]
        joined = torch.cat(taps, -1)
        return self.fc(self.input_norm(joined) if self.variant.get("norm_before_fc") else joined)

    def _layer(self, embedded, states, window):
        layer, positions = self.midlayer, torch.arange(len(states))
        distances = positions[:, None] - positions
        mask = torch.where((distances >= 0) & (distances < (window or len(states))), 0, -torch.inf)
        normed = layer.hidden_norm(states)
        joined = torch.cat([layer.input_layernorm(embedded), normed], -1)[None]
        attended, _ = layer.self_attn(joined, self.rotary_emb(joined, positions[None]), mask[None, None])
        hidden = (normed if self.variant.get("norm_before_residual") else states) + attended[0]
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))
