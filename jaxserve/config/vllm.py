"""From options as vLLM spells them to ours, by the tables in vllm_table.py. Flags and keywords both come this way."""

import functools
import logging
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from jaxserve.config.vllm_table import IGNORED, IGNORED_VALUES, REFUSED, RENAMED, SYNONYMS
from jaxserve.errors import StartupError, brief, did_you_mean

logger = logging.getLogger(__name__)


class UnknownOptionError(StartupError, TypeError):
    """Also a TypeError, as is any keyword that a function does not take."""


@dataclass(frozen=True, kw_only=True)
class Rule:
    takes: str
    """Nothing for a switch, = for one value and + for several."""
    reason: str = ""
    is_refused: bool = False
    harmless: tuple[str, ...] = ()

    def lets_pass(self, value: Any, given: Mapping[str, Any]) -> bool:
        allowed = [str(given.get(text[1:])) if text[0] == "@" else text for text in self.harmless]
        return not self.is_refused or str(value) in allowed or not (value or self.harmless)


def _read_rules() -> Iterator[tuple[str, Rule]]:
    for table in IGNORED, REFUSED:
        for reason, row in table.items():
            for name, takes, values in re.findall(r"([\w.]+)([=+]?)(\S*)", row):
                harmless = tuple(filter(None, values.split("|")))
                yield name, Rule(takes=takes, reason=reason, is_refused=table is REFUSED, harmless=harmless)
    yield from ((name, Rule(takes="=")) for name in RENAMED)


RULES = dict(_read_rules())
_SORTED_BY_KEY = {name.partition(".")[0] for name in RULES if "." in name}


def as_flag(name: str) -> str:
    option, dot, keys = name.partition(".")
    return f"--{option.replace('_', '-')}{dot}{keys}"


def translate(
    given: Mapping[str, Any], declared: Collection[str], spell: Callable[[str], str] = str
) -> tuple[dict[str, Any], list[str]]:
    """The declared options that `given` amounts to, and a notice for each one that has no effect.

    None means unset. A name with dots sets one key of a JSON option. A second pass changes nothing.
    """
    options: dict[str, Any] = {}
    notices: list[str] = []

    def take(name: str, value: Any) -> None:
        option, *keys = name.split(".")
        if value is None and not keys:
            return
        if name in RENAMED and name not in declared:
            if value not in (None, {}):
                take(RENAMED[name], value)
        elif name in _SORTED_BY_KEY and isinstance(value, dict) and value:
            for key, inner in value.items():
                take(f"{name}.{key}", inner)
        elif name not in declared and (rule := RULES.get(name, None if option in declared else RULES.get(option))):
            if not rule.lets_pass(value, given):
                # Only a value from a short list is quoted, since others may be secrets.
                quoted = f" {brief(value)}" if len(rule.harmless) > 1 else ""
                raise StartupError(f"{spell(name)}{quoted} is not supported. {rule.reason}")
            notices.append(f"{spell(name)} has no effect. {rule.reason}")
        elif option not in declared:
            raise UnknownOptionError(f"{brief(name)} is not an option.{did_you_mean(option, [*declared, *RULES])}")
        else:
            word = "" if isinstance(value, dict | list) else brief(value).strip("'").lower()
            if name in IGNORED_VALUES and word in IGNORED_VALUES[name][0].split():
                notices.append(f"{spell(name)} {word} has no effect. {IGNORED_VALUES[name][1]}")
            elif (value := SYNONYMS.get(name, {}).get(word, value)) is not None or keys:
                _put(options, [option, *keys], value)

    # Whole options come first, so that a single key, under whatever name, is added to them.
    for name in sorted(given, key=lambda name: "." in (RENAMED.get(name) or name)):
        take(name, given[name])
    return options, notices


def _put(target: dict[str, Any], path: list[str], value: Any) -> None:
    """The caller's dictionaries are copied, never changed."""
    for key in path[:-1]:
        if not isinstance(inner := target.get(key) or {}, dict):
            raise StartupError(f"{'.'.join(path)} cannot be set, since {key} is {brief(inner)} and not a JSON object.")
        target[key] = dict(inner)
        target = target[key]
    target[path[-1]] = value


def takes_vllm_keywords[T: type](declaration: T) -> T:
    """Let a dataclass of options be called with vLLM's keywords too."""
    initialise, declared = vars(declaration)["__init__"], [field.name for field in fields(declaration)]

    @functools.wraps(initialise)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        options, notices = translate(keywords, declared)
        initialise(self, *arguments, **options)
        for notice in notices:
            logger.warning("%s", notice)

    type.__setattr__(declaration, "__init__", __init__)
    return declaration
