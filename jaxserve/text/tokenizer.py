"""A model's tokenizer, exactly as transformers builds it, and safe to use from many threads."""

import importlib.metadata
import logging
import re
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from jaxserve.errors import StartupError
from jaxserve.files.disk_cache import DiskCache
from jaxserve.files.model_files import ModelFiles
from jaxserve.text.grammars.compiler import SPECIAL_MARK

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tekken.json",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "tiktoken.model",
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE_BYTES = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell a printable byte as itself, and number the others from U+0100.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE_BYTES)))
}
_AS_LATIN_1 = {ord(letter): byte for letter, byte in _BYTE_OF.items()}


class InputRules(msgspec.Struct, frozen=True, kw_only=True):
    """What transformers' tokenizer does to an input that an embedder or a classifier takes whole."""

    max_length: int
    cuts_left: bool
    has_token_types: bool


class _Prepared(msgspec.Struct):
    """What transformers makes of a folder. Importing it takes seconds, so this is cached."""

    backend: str
    chat_template: str | None
    tool_template: str | None
    special_tokens: dict[str, Any]
    eos_token_id: int | None
    is_byte_level: bool
    input_rules: InputRules


class Tokenizer:
    def __init__(self, files: ModelFiles, prepared: _Prepared | None = None) -> None:
        self._files = files
        prepared = prepared or _prepare(files)
        self._without_backend = msgspec.structs.replace(prepared, backend="")
        self.backend = tokenizers.Tokenizer.from_str(prepared.backend)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.chat_template, self.special_tokens = prepared.chat_template, prepared.special_tokens
        self.tool_template = prepared.tool_template
        """The one named tool_use, which some models have for chats with tools."""
        self.eos_token_id = prepared.eos_token_id
        self.input_rules = prepared.input_rules
        self._is_byte_level = prepared.is_byte_level
        self._added = set(self.backend.get_added_tokens_decoder())
        self.fixed_text = cache(self._fixed_text)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy does not read the files again, since they may have changed."""
        return Tokenizer, (self._files, msgspec.structs.replace(self._without_backend, backend=self.backend.to_str()))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # Only the batch methods release the GIL.
        token_ids = self.backend.encode_batch_fast([well_formed(text)], add_special_tokens=False)[0].ids
        return self.framed(token_ids) if add_special_tokens else token_ids

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return frozenset(token for token, added in self.backend.get_added_tokens_decoder().items() if added.special)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that are added before a text, and those after it."""
        encoding = self.backend.encode("a")
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def framed(self, token_ids: list[int]) -> list[int]:
        """Text that a chat template wrote has its BOS already, and a second one degrades a model."""
        before, after = self.frame
        return ([] if token_ids[: len(before)] == before else before) + token_ids + after

    def decode(self, token_ids: list[int], *, skip_special_tokens: bool = False) -> str:
        return self.backend.decode_batch([token_ids], skip_special_tokens=skip_special_tokens)[0]

    def token_bytes(self, token_id: int) -> bytes:
        """A token's own bytes, which need not be whole characters. A model may have ids that spell nothing."""
        token = self.backend.id_to_token(token_id) or ""
        if token_id in self._added:
            return token.encode()
        if self._is_byte_level:
            if _BYTE_OF.keys() >= set(token):
                return token.translate(_AS_LATIN_1).encode("latin-1")
            return b"".join(bytes([_BYTE_OF[letter]]) if letter in _BYTE_OF else letter.encode() for letter in token)
        if match := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(match[1])
        return token.replace("\u2581", " ").encode()

    def spellings(self) -> list[bytes]:
        """Every token's bytes, for grammars. Special tokens, and tags such as <think>, match only their names."""
        size = max(self.backend.get_vocab().values()) + 1
        spellings = [self.token_bytes(token) for token in range(size)]
        for token, added in self.backend.get_added_tokens_decoder().items():
            if added.special or (added.content.startswith("<") and added.content.endswith(">")):
                spellings[token] = SPECIAL_MARK + spellings[token]
        return spellings

    def _fixed_text(self, token_id: int, skip_special_tokens: bool) -> str | None:
        """What a token adds after any whole character, or None if that depends on its neighbours."""
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return None
        text = self.backend.decode([token_id], skip_special_tokens)
        return None if "\ufffd" in text else text

    @cached_property
    def for_callers(self) -> Any:
        """A transformers tokenizer of the caller's own, so that changing its settings cannot affect the engine."""
        return _load_with_transformers(self._files)


def well_formed(text: str) -> str:
    """Replace lone surrogates, such as half an emoji, with U+FFFD."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _prepare(files: ModelFiles) -> _Prepared:
    paths = [*Path(files.folder).iterdir(), *Path(files.folder).glob("additional_chat_templates/*")]
    sources = [path for path in sorted(paths) if path.is_file() and path.suffix != ".safetensors"]
    stamps = [(str(path), path.stat().st_size, path.stat().st_ctime_ns) for path in sources]
    versions = [importlib.metadata.version(package) for package in ("transformers", "tokenizers")]
    store, key = DiskCache("tokenizers"), repr((_Prepared.__struct_fields__, versions, stamps))
    if stored := store.get(key):
        return msgspec.msgpack.decode(stored, type=_Prepared)
    loaded = _load_with_transformers(files)
    backend = loaded.backend_tokenizer.to_str()
    templates = loaded.chat_template if isinstance(loaded.chat_template, dict) else {"default": loaded.chat_template}
    of_the_processor = (
        files.read_json("chat_template.json").get("chat_template") if not any(templates.values()) else None
    )
    prepared = _Prepared(
        backend=backend,
        chat_template=of_the_processor if isinstance(of_the_processor, str) else templates.get("default"),
        tool_template=templates.get("tool_use"),
        special_tokens={name: str(token) for name, token in loaded.special_tokens_map.items()},
        eos_token_id=loaded.eos_token_id,
        is_byte_level="ByteLevel" in str(msgspec.json.decode(backend).get("decoder")),
        input_rules=InputRules(
            max_length=int(min(loaded.model_max_length, 2**31)),
            cuts_left=loaded.truncation_side == "left",
            has_token_types="token_type_ids" in loaded.model_input_names,
        ),
    )
    store.put(key, msgspec.msgpack.encode(prepared))
    return prepared


def _load_with_transformers(files: ModelFiles) -> Any:
    name, advice = files.repository or files.folder, "Pass tokenizer, or skip_tokenizer_init to work with token ids."
    if not (found := [file for file in _TOKENIZER_FILES if Path(files.folder, file).exists()]):
        raise StartupError(f"{name} has no tokenizer. {advice}")
    logging.getLogger("transformers").addFilter(_is_not_about_torch)
    from transformers import AutoTokenizer

    try:
        if found[0] == "tekken.json":  # This also writes the chat template that Mistral's folders lack.
            from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

            loaded = convert_tekken_tokenizer(str(Path(files.folder, found[0])))
            loaded.add_bos_token = True  # As Mistral's own library does.
            return loaded
        if found[0] == "tiktoken.model":
            from jaxserve.text.tiktoken_files import load_tiktoken

            return load_tiktoken(Path(files.folder, found[0]))
        loaded = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False, mistral_format=False)
    except Exception as error:
        raise StartupError(f"The tokenizer of {name} cannot be loaded: {str(error).strip()[:300]} {advice}") from error
    if not hasattr(loaded, "backend_tokenizer"):
        raise StartupError(f"The tokenizer of {name} is not one that the tokenizers library can run. {advice}")
    return loaded


def _is_not_about_torch(record: logging.LogRecord) -> bool:
    """transformers warns as it is imported that torch is absent, and a tokenizer has no use for torch."""
    return "PyTorch was not found" not in record.getMessage()
