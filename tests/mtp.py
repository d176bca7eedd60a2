"""An MTP head for a tiny model, built of transformers' own layers."""

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpLayer

from tests.tiny_model import randomised

_QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "mtp_block": "layers.0",
    "post_norm": "norm",
}


class MtpHead:
    def __init__(self, model):
        self.model, decoder = model.eval(), model.model
        self.is_qwen = model.config.model_type.startswith("qwen")
        layer = model.config.layer_types.index("full_attention") if self.is_qwen else len(decoder.layers)
        self.layer = randomised(
            lambda config: MtpLayer(config, type(decoder.layers[0]), type(decoder.norm), layer), model.config
        )

    def save_into(self, folder):
        tensors = load_file(path := f"{folder}/model.safetensors")
        after_the_last = f"model.layers.{self.model.config.num_hidden_layers}"
        for name, tensor in self.layer.state_dict().items():
            first, _, rest = name.partition(".")
            if self.is_qwen:
                tensors[f"mtp.{_QWEN_NAMES[first]}.{rest}"] = tensor
            else:
                own = name.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
                tensors[f"{after_the_last}.{own}"] = tensor
        if not self.is_qwen:
            tensors[f"{after_the_last}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{after_the_last}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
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
