"""The parser of every command. One that takes the engine's options also takes vLLM's flags, and a config file."""

import argparse
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

from jaxserve.cli.config_file import read_config
from jaxserve.cli.flags import CONFIG_FLAG, Texts, loose, with_dashes
from jaxserve.config.vllm import RULES, as_flag, translate
from jaxserve.config.vllm_table import SHORT_FLAGS
from jaxserve.errors import StartupError, brief, did_you_mean

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]+)?(=.*)?", re.DOTALL)
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class Parser(argparse.ArgumentParser):
    """vLLM's flags are added as they are met, which keeps hundreds of them out of --help and of every start."""

    def __init__(self, **settings: Any) -> None:
        settings["allow_abbrev"] = False
        self.flags: dict[str, argparse.Action] = {}
        """By every spelling, and a positional argument by its name."""
        self.groups: dict[str, list[argparse.Action]] = {"": []}
        """By title."""
        self.commands: Mapping[str, Parser] = {}
        super().__init__(**settings)
        self.notices: list[str] = []
        self._foreign: list[str] = []

    def add_argument(self, *names: Any, **settings: Any) -> argparse.Action:
        return self._add_with(super().add_argument, "", *names, **settings)

    def add_argument_group(self, title: Any = "", *args: Any, **settings: Any) -> Any:
        return self._watching(super().add_argument_group(title, *args, **settings), title)

    def add_mutually_exclusive_group(self, **settings: Any) -> Any:
        return self._watching(super().add_mutually_exclusive_group(**settings), "")

    def add_subparsers(self, **settings: Any) -> Any:
        commands = super().add_subparsers(**settings)
        self.commands = commands.choices
        return commands

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxserve: error: {message.rstrip('.')}{'' if message.endswith('?') else '.'}\n")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = with_dashes(sys.argv[1:] if args is None else list(args))
        if self.commands:
            if words and not words[0].startswith("-") and words[0] not in self.commands:
                self.error(_not_one_of(words[0], self.commands))
            return super().parse_known_args(words, namespace)
        end = words.index("--") if "--" in words else len(words)
        words[:end] = map(self._recognise, words[:end])
        takes_engine_options = CONFIG_FLAG in self.flags
        if takes_engine_options and not {"-h", "--help"} & set(words):
            words = [*self._words_from_files(words), *words]  # The last word wins.
        parsed, rest = super().parse_known_args(words, namespace)
        if takes_engine_options:
            declared = {action.dest for action in self.flags.values()} - set(self._foreign)
            names = [name for name, value in vars(parsed).items() if value is not None]
            given = {name: vars(parsed).pop(name) for name in names if name in declared or name in self._foreign}
            options, notices = translate(given, declared, as_flag)
            vars(parsed).update(options, notices=self.notices + notices)
        return parsed, rest

    def _watching(self, group: Any, title: str) -> Any:
        """argparse has no public way to list a parser's arguments, so they are noted as they are added."""
        group.add_argument = partial(self._add_with, group.add_argument, title)
        return group

    def _add_with(
        self, add: Callable[..., argparse.Action], title: str, *names: Any, **settings: Any
    ) -> argparse.Action:
        if "choices" in settings and "type" not in settings:
            settings["type"] = partial(_one_of, settings["choices"])
        action = add(*names, **settings)
        self.flags |= dict.fromkeys(action.option_strings or [action.dest], action)
        self.groups.setdefault(title, []).append(action)
        return action

    def _recognise(self, word: str, place: str = "") -> str:
        """The word with its flag, if it is one, spelt in full and known to argparse."""
        known = self.flags
        if word.startswith("--help="):
            return "--help"
        if not (match := _FLAG.fullmatch(re.sub(r"^-O(?=\d)", "-O=", word))):
            return word
        flag, keys, value = match[1], match[2] or "", match[3] or ""
        foreign = _vllm_flags() if CONFIG_FLAG in known else {}
        if flag not in known and flag not in foreign:
            if flag[:2] in known:  # As in -ofile.
                return word
            flags = {name for name in (*known, *foreign) if name.startswith("-")}
            longer = [whole for whole in flags if whole.startswith(flag)] if foreign and flag[1] == "-" else []
            if len(longer) != 1:
                advice = did_you_mean(flag, flags) or f" See {self.prog} --help."
                self.error(f"{place}{flag} is not an option.{advice}")
            self.notices.append(f"{flag} is taken as {longer[0]}.")
            flag = longer[0]
        if flag in known and not (keys and foreign):
            return flag + keys + value
        name = known[flag].dest if flag in known else foreign[flag]
        spelt, name = as_flag(name) + keys, name + keys.removesuffix("+")
        if spelt not in known:
            self._add_foreign(spelt, name)
        return (flag if flag.startswith("--no-") else spelt) + value

    def _add_foreign(self, flag: str, name: str) -> None:
        settings: dict[str, Any] = {"type": loose}
        if flag.endswith("+"):
            settings = {"type": lambda text: text.split(","), "action": "extend"}
        elif "." not in name and RULES[name].takes != "=":
            settings = (
                {"nargs": "+", "action": Texts} if RULES[name].takes else {"action": argparse.BooleanOptionalAction}
            )
        elif name == "hf_token":
            settings |= {"nargs": "?", "const": True}
        self.add_argument(flag, dest=name, default=argparse.SUPPRESS, help=argparse.SUPPRESS, **settings)
        self._foreign.append(name)

    def _words_from_files(self, words: list[str]) -> Iterator[str]:
        finder = Parser(add_help=False)
        finder.add_argument(CONFIG_FLAG, action="append", default=[])
        for path in argparse.ArgumentParser.parse_known_args(finder, words)[0].config:
            for place, key, text in read_config(path):
                word = with_dashes([key if key.startswith("-") else f"--{key}"])[0]
                if not _FLAG.fullmatch(word) or word in (CONFIG_FLAG, "--help"):
                    raise StartupError(f"{place}: {brief(key)} is not an option that a file can set.")
                action = self.flags[flag := self._recognise(word, f"{place}: ")]
                if action.nargs != 0:
                    yield f"{flag}={text}"
                elif text.lower() not in _TRUTH:
                    raise StartupError(f"{place}: {key} must be true or false, and is {brief(text)}.")
                elif _TRUTH[text.lower()]:
                    yield flag
                elif isinstance(action, argparse.BooleanOptionalAction):
                    yield (
                        flag.replace("--no-", "--") if flag.startswith("--no-") else f"--no-{as_flag(action.dest)[2:]}"
                    )


def _one_of(choices: Collection[str], word: str) -> str:
    if word not in choices:
        raise argparse.ArgumentTypeError(_not_one_of(word, choices))
    return word


def _not_one_of(word: str, choices: Collection[str]) -> str:
    return f"{brief(word)} is not one of {', '.join(choices)}.{did_you_mean(word, choices)}"


def _vllm_flags() -> dict[str, str]:
    names = {name: rule for name, rule in RULES.items() if "." not in name}
    negated = {as_flag(f"no_{name}"): name for name, rule in names.items() if not rule.takes}
    return {as_flag(name): name for name in names} | negated | SHORT_FLAGS
