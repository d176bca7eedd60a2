"""The text models of Qwen2.5-VL and Qwen3-VL, which differ from Qwen2 and Qwen3 only in their defaults."""

from jaxserve.models.config import ModelConfig
from jaxserve.models.families.qwen import Qwen2, Qwen3, Qwen3Moe
from jaxserve.models.tensor_names import View


class Qwen25Vl(Qwen2):
    ARCHITECTURES = ["Qwen2_5_VLForConditionalGeneration"]
    MODEL_TYPES = ["qwen2_5_vl_text", "qwen2_5_vl"]
    DEFAULTS = Qwen2.DEFAULTS | {"max_window_layers": 80, "rms_norm_eps": 1e-5, "rope_theta": 1e6}


class Qwen3Vl(Qwen3):
    ARCHITECTURES = ["Qwen3VLForConditionalGeneration"]
    MODEL_TYPES = ["qwen3_vl_text", "qwen3_vl"]
    DEFAULTS = {"max_position_embeddings": 128000, "head_dim": 128, "rope_theta": 5e5}


class Qwen3VlMoe(Qwen3Moe):
    ARCHITECTURES = ["Qwen3VLMoeForConditionalGeneration"]
    MODEL_TYPES = ["qwen3_vl_moe_text", "qwen3_vl_moe"]
    DEFAULTS = {
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "norm_topk_prob": True,
        "tie_word_embeddings": True,
    }

    @classmethod
    def views_of(cls, tensor: str, shape: tuple[int, ...], config: ModelConfig) -> dict[str, View]:
        """The published checkpoints hold each expert as [inputs, outputs]. As in transformers, the shape tells."""
        assert config.experts
        size, hidden = config.experts.intermediate_size, config.hidden_size
        usual = {"gate_up_proj": (2 * size, hidden), "down_proj": (hidden, size)}.get(tensor.rpartition(".experts.")[2])
        if usual is None or len(shape) != 3 or shape[1:] == usual:
            return super().views_of(tensor, shape, config)
        views = cls.views(tensor, (shape[0], shape[2], shape[1]))
        return {name: View((view.where[0], slice(None), view.where[1]), True) for name, view in views.items()}
