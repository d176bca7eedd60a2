"""Tiny random models that embed or classify, saved by transformers itself, with a WordPiece tokenizer."""

import string

import transformers as hf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tests.tiny_model import VOCAB_SIZE, randomised

CONTEXT = 160
_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": CONTEXT,
}
_PAST_PADDING = {"max_position_embeddings": CONTEXT + 2, "pad_token_id": 1}
_DECODER = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
_NO_SPECIAL_TOKENS = dict.fromkeys(f"{name}_token_id" for name in ("pad", "eos", "bos", "cls", "sep"))
_DISTILLED = {"dim": 48, "hidden_dim": 70, "n_layers": 2, "n_heads": 3}
CONFIGS = {
    "bert": (hf.BertConfig, _SIZES),
    "distilbert": (hf.DistilBertConfig, {"vocab_size": VOCAB_SIZE, "max_position_embeddings": CONTEXT} | _DISTILLED),
    "roberta": (hf.RobertaConfig, _SIZES | _PAST_PADDING | {"type_vocab_size": 1}),
    "xlm-roberta": (hf.XLMRobertaConfig, _SIZES | _PAST_PADDING | {"type_vocab_size": 1}),
    "mpnet": (hf.MPNetConfig, _SIZES | _PAST_PADDING),
    "modernbert": (hf.ModernBertConfig, _SIZES | _NO_SPECIAL_TOKENS | {"num_hidden_layers": 4, "local_attention": 12}),
    "qwen3": (hf.Qwen3Config, _SIZES | _DECODER),
    "gemma3": (
        hf.Gemma3TextConfig,
        _SIZES | _DECODER | {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def save_encoder(folder, kind="bert", auto=hf.AutoModel, **overrides):
    """Returns transformers' model. `auto` may be another class, such as AutoModelForSequenceClassification."""
    make_config, settings = CONFIGS[kind]
    model = randomised(auto.from_config, make_config(**settings | overrides))
    for name, parameter in model.named_parameters():
        if name.endswith("LayerNorm.weight"):
            parameter.data += 1
    model.save_pretrained(folder)
    _tokenizer(has_token_types=kind == "bert").save_pretrained(folder)
    return model.eval()


def _tokenizer(*, has_token_types):
    letters = string.ascii_lowercase + string.digits
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    pieces = [*special, "yes", "no", *string.punctuation, *letters, *(f"##{letter}" for letter in letters)]
    backend = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    backend.decoder = decoders.WordPiece()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        **dict(zip(("pad_token", "unk_token", "cls_token", "sep_token"), special, strict=True)),
        model_max_length=CONTEXT,
        model_input_names=["input_ids", "attention_mask", *["token_type_ids"] * has_token_types],
    )
