"""Kimi's tokenizer, built from its tiktoken.model without the Python code that comes with the checkpoint."""

import base64
import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

_CLASS = "TikTokenTokenizer"
_NUM_ADDED = 256
_KEPT_SETTINGS = "bos_token", "eos_token", "unk_token", "pad_token", "chat_template"
# The file holds only the ranks. How text is split before merging is in Kimi's code: a run of Han is a piece of its own.
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"\p{Han}+",
        f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}",
        f"{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own reader keeps a copy under the file's name, and would miss a change to it."""
        lines = map(bytes.split, filter(None, Path(tiktoken_url).read_bytes().splitlines()))
        return {base64.b64decode(token): int(rank) for token, rank in lines}


def load_tiktoken(path: Path) -> Any:
    settings = json.loads(path.with_name("tokenizer_config.json").read_bytes())
    if (named := settings.get("tokenizer_class")) != _CLASS:
        raise ValueError(f"its class is {named}, and a tiktoken.model can be read only for Kimi's {_CLASS}.")
    backend = _Converter(str(path), pattern=PATTERN).converted()
    listed = settings.get("added_tokens_decoder", {})
    first = backend.get_vocab_size()
    for token_id in range(first, first + _NUM_ADDED):
        entry = listed.get(str(token_id), {"content": f"<|reserved_token_{token_id}|>", "special": True})
        backend.add_tokens([AddedToken(entry["content"], special=entry.get("special", False), normalized=False)])
    # from_pretrained would convert the ranks again, with another maker's pattern.
    kept = {name: settings[name] for name in _KEPT_SETTINGS if name in settings}
    if (template := path.with_name("chat_template.jinja")).exists():
        kept["chat_template"] = template.read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **kept)
