"""A YAML file of options, as vLLM's --config takes: each key is a flag's name."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.errors import StartupError

MAX_BYTES = 1 << 20


class Entry(NamedTuple):
    place: str
    key: str
    text: str
    """A scalar just as it was typed, so that a key of 0123 or a revision of 1e10 stays text. Else JSON."""


def read_config(path: str) -> list[Entry]:
    import yaml

    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is over {MAX_BYTES >> 20} MiB")
        return list(_entries(path, yaml.SafeLoader(content)))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise StartupError(f"{path}{line} is not valid YAML: {error.problem}.") from error
    except yaml.reader.ReaderError as error:
        raise StartupError(f"{path} is not text in UTF-8 or UTF-16, at byte {error.position}.") from error
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise StartupError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from error


def _entries(path: str, loader: Any) -> Iterator[Entry]:
    while loader.check_node():
        if _is_null(document := loader.get_node()):
            continue
        if document.id != "mapping" or any(key.id != "scalar" for key, _ in document.value):
            raise ValueError("it must hold a line such as `max-model-len: 8192` for each option")
        loader.flatten_mapping(document)
        for key, node in document.value:
            if _is_null(node) or node.value == []:
                continue
            if node.id == "scalar":
                text = node.value
            elif node.id == "sequence":
                text = _as_json([i.value if i.id == "scalar" else loader.construct_document(i) for i in node.value])
            else:
                text = _as_json(loader.construct_document(node))
            yield Entry(f"{path}, line {key.start_mark.line + 1}", key.value, text)


def _is_null(node: Any) -> bool:
    return node.tag.endswith(":null")


def _as_json(value: Any) -> str:
    text = ""
    for piece in json.JSONEncoder(default=str).iterencode(value):
        if len(text := text + piece) > MAX_BYTES:
            raise ValueError(f"its aliases expand to over {MAX_BYTES >> 20} MiB")
    return text
