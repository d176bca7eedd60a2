"""An MTP head for a tiny Qwen3-Next or Qwen3.5, built of transformers' own layers."""

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests.tiny_model import randomised

_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


class MtpHead:
    def __init__(self, model):
        self.model, decoder = model.eval(), model.model
        layer = model.config.layer_types.index("full_attention")
        self.layer = randomised(
            lambda config: MtpLayer(config, type(decoder.layers[0]), type(decoder.norm), layer), model.config
        )

    def save_into(self, folder):
        tensors = load_file(path := f"{folder}/model.safetensors")
        for name, tensor in self.layer.state_dict().items():
            first, _, rest = name.partition(".")
            tensors[f"mtp.{_NAMES[first]}.{rest}"] = tensor
        save_file(tensors, path, {"format": "pt"})

    @torch.no_grad()
    def drafts(self, tokens, count):
        """The greedy guesses at what follows `tokens`."""
        decoder, tokens = self.model.model, list(tokens)
        hidden = decoder(torch.tensor([tokens[:-1]])).last_hidden_state
        for _ in range(count):
            following, length = decoder.embed_tokens(torch.tensor([tokens[1:]])), len(tokens) - 1
            positions, mask = torch.arange(length)[None], torch.full((1, 1, length, length), -torch.inf).triu(1)
            last = self.layer(following, hidden, decoder.rotary_emb(hidden, positions), mask, positions, None)[:, -1:]
            tokens.append(self.model.lm_head(last).argmax().item())
            hidden = torch.cat([hidden, last], 1)
        return tokens[-count:]
