"""An EAGLE-3 head: one layer, which takes a token and the state before it, and predicts the token after that.

That state is the fusion of the target's taps. For a draft, which the target has not seen, it is the head's own output.
"""

import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxserve.models.batch import Batch, Rows
from jaxserve.models.config import LayerKind
from jaxserve.models.decoder import Decoder
from jaxserve.models.families.eagle3_config import Eagle3Config
from jaxserve.models.layers.attention import SelfAttention
from jaxserve.models.layers.basic import MLP, Head, Hidden, RMSNorm
from jaxserve.models.layers.block import Block
from jaxserve.models.layers.taps import Taps
from jaxserve.models.sharding import Layout
from jaxserve.models.weights import Entry, Schemes, Scope

# The maps between vocabularies, which are not weights, and what only training needs.
_UNUSED = re.compile(r"^(d2t|t2d)$|^verifier_|\.rotary_emb\.inv_freq$")
_NEVER = -1e30
"""The logit of a token that the head lacks. The sampler would take an infinity for a fault."""


class Eagle3(Decoder):
    EMBEDDING, LAYER, FINAL_NORM = "embed_tokens", "layers.{layer}", "norm"
    config: Eagle3Config

    @classmethod
    def rename(cls, tensor: str) -> str | None:
        name = tensor.removeprefix("model.").replace("midlayer.", "layers.0.")
        return None if _UNUSED.search(name) else name

    def __init__(self, config: Eagle3Config, layout: Layout, schemes: Schemes) -> None:
        super().__init__(config, layout, schemes)
        root = Scope(config=config, layout=layout, schemes=schemes)
        self.target_taps = Taps(root, config.taps)
        if config.shares_embedding:
            del self.embedding
        if config.shares_head:
            del self.head
        elif config.draft_vocab_size < config.vocab_size:
            self.head = _ReducedHead(root, config)

    def make_block(self, scope: Scope, kind: LayerKind) -> Block:
        return _Eagle3Block(scope, kind, self.config)

    def draft_for(self, target: Decoder) -> None:
        target.taps = self.target_taps
        if self.config.shares_embedding:
            self.embedding = target.embedding
        if self.config.shares_head:
            self.head = target.head

    def state_for_drafts(self, unnormed: Hidden, normed: Hidden) -> Hidden:
        return normed if self.config.norm_output else unnormed


class _Eagle3Block(Block):
    """Attention sees the token beside the state, and only the state goes on through the residual."""

    def __init__(self, scope: Scope, kind: LayerKind, config: Eagle3Config) -> None:
        head_norm = RMSNorm if config.has_head_norms else None
        mixer = SelfAttention(scope / "self_attn", kind.mixer, head_norm=head_norm, input_size=2 * config.hidden_size)
        super().__init__(scope, mixer, MLP(scope / "mlp"))
        self.state_norm = RMSNorm(scope / "hidden_norm")
        self.norm_before_residual = config.norm_before_residual

    def mixer_inputs(self, hidden: Hidden, entry: Entry, batch: Batch) -> tuple[Array, Hidden]:
        assert batch.previous_hidden is not None
        state = batch.previous_hidden.astype(jnp.float32)
        normed_state = self.state_norm(state, entry)
        joined = jnp.concatenate([self.norms[0](hidden, entry), normed_state], -1)
        return joined, normed_state if self.norm_before_residual else state


class _ReducedHead(Head):
    """It knows only the commonest tokens. Its logits are given at the target's ids, by which noise is keyed."""

    def __init__(self, scope: Scope, config: Eagle3Config) -> None:
        super().__init__(replace(scope, config=replace(config, vocab_size=config.draft_vocab_size)), None)
        self.target_vocab_size = config.vocab_size
        self.target_ids = config.target_ids or np.arange(self.size, dtype=np.int32).tobytes()
        self.description = repr((self.target_vocab_size, self.target_ids))

    def all_logits(self, hidden: Hidden, rows: Rows) -> Float[Array, "tokens vocab"]:
        own_ids = np.full(self.target_vocab_size, self.size, np.int32)
        own_ids[np.frombuffer(self.target_ids, np.int32)] = np.arange(self.size)
        padded = jnp.pad(super().all_logits(hidden, rows), ((0, 0), (0, 1)), constant_values=_NEVER)
        return jnp.take(padded, own_ids, axis=1, mode="clip")
