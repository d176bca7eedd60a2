"""Takes a prompt's pictures in: finds their files, measures them, and writes their tiles into the prompt."""

import asyncio
import logging
import pickle
import signal
import threading
from collections.abc import Callable, Container, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec

from jaxserve.config import EngineArgs
from jaxserve.engine.admission.pictures import decoding, fetching, limits
from jaxserve.engine.admission.pictures.cache import PictureCache
from jaxserve.engine.admission.pictures.families import Family, Plan
from jaxserve.engine.admission.pictures.limits import PictureError
from jaxserve.engine.admission.pictures.prompt import MeasuredPicture, PicturePrompt, Supplies
from jaxserve.engine.admission.pictures.sources import Source, file_of, source_of
from jaxserve.engine.admission.workers import WorkerDiedError, Workers
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.protocol.messages import CoreInfo
from jaxserve.text.content import PicturePart
from jaxserve.text.prompt import TextPrompt
from jaxserve.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_KWARGS = "mm_processor_kwargs"
_WORKERS = 4
_LOADING = threading.Lock()
"""Pillow loads an opened image when it is first used, and a caller may give one to many requests at once."""


class PictureProcessor:
    """Safe to use from many threads. A copy in another process has a cache and workers of its own."""

    def __init__(self, args: EngineArgs, family: Family, info: CoreInfo, tokenizer: Tokenizer) -> None:
        self._args, self._family, self._info, self._tokenizer = args, family, info, tokenizer
        self.cache = PictureCache()
        deaths = (*limits.CRASHES, -signal.SIGPROF, -signal.SIGABRT)
        self._workers = Workers(decoding.__name__, "decodes pictures", deaths, count=_WORKERS)

    def __reduce__(self) -> tuple[Any, ...]:
        return PictureProcessor, (self._args, self._family, self._info, self._tokenizer)

    def close(self) -> None:
        self._workers.close()

    def urls(self, parts: Sequence[PicturePart]) -> dict[str, PicturePart]:
        """Those that must be fetched. This checks all that can be checked without a file."""
        if len(parts) > (limit := self._args.picture_limit):
            problem = f"This prompt has {len(parts):,} pictures, and the limit is {limit:,}. See --limit-mm-per-prompt."
            raise InvalidRequestError(problem, parts[limit].param)
        urls: dict[str, PicturePart] = {}
        for part in parts:
            try:
                url = source_of(part).remote_url
            except PictureError as error:
                raise part.refusal(str(error)) from None
            if url:  # The part goes along only to be named in an error.
                urls.setdefault(url, PicturePart(kind=part.kind, fields={}, param=part.param, index=part.index))
        return urls

    async def fetch(self, urls: Mapping[str, PicturePart], pay: Callable[[int], None]) -> dict[str, list[bytes]]:
        return await fetching.fetch_all(urls, self._args.allowed_media_domains or (), pay)

    def supplies_for(self, parts: Sequence[PicturePart], cached: Container[bytes]) -> Supplies:
        """For a Python caller, whose thread may be running an event loop."""
        fetched = {}
        if urls := self.urls(parts):
            with ThreadPoolExecutor(1) as thread:
                fetched = thread.submit(asyncio.run, self.fetch(urls, lambda size: None)).result()
        files = {url: b"".join(pieces) for url, pieces in fetched.items()}
        return Supplies(fetched=files, cached=cached, run=self._in_a_worker)

    def write_in(
        self, prompt: TextPrompt | list[int], parts: Sequence[PicturePart], supplies: Supplies, settings: Any
    ) -> PicturePrompt:
        """`settings` are the request's mm_processor_kwargs."""
        family = self.family_for(settings)
        slot_id, placeholder_id = map(self._id_of, (family.SLOT, family.PLACEHOLDER))
        text, param = ("", "prompt") if isinstance(prompt, list) else (prompt.text, prompt.param)
        num_slots = prompt.count(slot_id) if isinstance(prompt, list) else prompt.source.count(family.SLOT)
        if num_slots != len(parts):
            problem = (
                f"This prompt has {len(parts):,} pictures, and {num_slots:,} of the token {family.SLOT}. "
                f"Write {family.WRITTEN} once for each picture."
            )
            raise InvalidRequestError(problem, param)
        measured = self._measure_all(parts, family, supplies)
        texts = [picture.plan.text for picture in measured]
        short: TextPrompt | list[int]
        if isinstance(prompt, TextPrompt):
            pieces = prompt.source.split(family.SLOT)
            source = "".join(piece + text for piece, text in zip(pieces, [*texts, ""], strict=True))
            short = replace(prompt, source=source)
        else:
            written = (self._tokenizer.encode(text, add_special_tokens=False) for text in texts)
            short = [new for old in prompt for new in (next(written) if old == slot_id else [old])]
        scale, shift = family.scale_and_shift
        return PicturePrompt(
            text=text,
            param=param,
            short=short,
            measured=measured,
            placeholder=family.PLACEHOLDER,
            placeholder_id=placeholder_id,
            row_end_ids=list(map(self._id_of, family.ROW_ENDS)),
            margin=int(family.WRITTEN != family.SLOT),
            scale=scale,
            shift=shift,
            cached=supplies.cached,
        )

    def family_for(self, settings: Any) -> Family:
        if not settings:
            return self._family
        try:
            family, unknown = _adjusted(self._family, settings)
        except ValueError as error:
            raise InvalidRequestError(str(error), _KWARGS) from None
        if unknown:
            raise InvalidRequestError(f"{_KWARGS} cannot set {brief(unknown[0])}. {_advice(family)}", _KWARGS)
        return family

    def _id_of(self, token: str) -> int:
        token_id = self._tokenizer.backend.token_to_id(token)
        assert token_id is not None
        return token_id

    def _measure_all(self, parts: Sequence[PicturePart], family: Family, supplies: Supplies) -> list[MeasuredPicture]:
        measured, size = [], 0
        for part in parts:
            try:
                source = source_of(part)
                file = file_of(source, supplies.fetched, self._args.allowed_local_media_path)
                size += len(file or b"")
                if size > limits.MOST_FILES_BYTES:
                    raise PictureError(limits.TOO_LARGE_TOGETHER)
                measured.append(self._measure(part, source, file, family, supplies))
            except PictureError as error:
                raise part.refusal(str(error)) from None
        return measured

    def _measure(
        self, part: PicturePart, source: Source, file: bytes | None, family: Family, supplies: Supplies
    ) -> MeasuredPicture:
        if file:
            size = supplies.run(decoding.measure_file, file)
            cut = partial(supplies.run, decoding.cut_file, file)
        else:
            with _LOADING:
                image = decoding.as_image(source.value)
                size = decoding.measure_image(image)
            cut = partial(decoding.cut_image, image)
        plan = self._plan(family.in_low_detail() if source.is_low_detail else family, *size)
        return MeasuredPicture(part=part, file=file, plan=plan, decode=partial(cut, plan, family.resample))

    def _plan(self, family: Family, width: int, height: int) -> Plan:
        """A picture that the tower or the context could never take is scaled down, if the family allows that."""
        most, context = self._info.max_picture_tokens, self._info.max_model_len
        plan = family.plan(width, height)
        if _most_placeholders(plan) > min(most, context - 1):
            plan = family.within(min(most, context // 2)).plan(width, height)
        if _most_placeholders(plan) > most:
            raise PictureError(
                f"it comes to {_most_placeholders(plan):,} tokens, and this engine takes {most:,} for a picture. "
                "See --mm-processor-kwargs and --max-model-len."
            )
        return plan

    def _in_a_worker(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            answer = pickle.loads(self._workers.ask(pickle.dumps((function.__name__, arguments))))
        except WorkerDiedError as death:
            is_slow = death.status == -signal.SIGPROF
            problem = f"decoding it takes more than {limits.CPU_SECONDS} s." if is_slow else "it crashed the decoder."
            raise PictureError(problem) from None
        if isinstance(answer, PictureError):
            raise answer
        return answer


def with_engines_settings(family: Family, settings: dict[str, Any] | None) -> Family:
    """A model card's line may have settings for video among these, so unknown ones get a notice and no error."""
    try:
        family, unknown = _adjusted(family, settings or {})
    except ValueError as error:
        raise StartupError(str(error)) from None
    if unknown:
        logger.warning("In %s, %s has no effect. %s", _KWARGS, ", ".join(map(brief, unknown)), _advice(family))
    return family


def _adjusted(family: Family, settings: Any) -> tuple[Family, list[str]]:
    """Also returns the keys that it does not know."""
    if not isinstance(settings, Mapping) or not isinstance(settings.get("images_kwargs", {}), Mapping):
        raise ValueError(f"{_KWARGS} must be an object, and is {brief(settings)}.")
    flat = {**settings, **settings.get("images_kwargs", {})}
    known = {name: flat.pop(name) for name in family.ADJUSTABLE if name in flat}
    try:
        return family.adjusted(known), [name for name in flat if name != "images_kwargs"]
    except (ValueError, msgspec.ValidationError) as error:
        raise ValueError(f"{_KWARGS} cannot be used: {error}.") from None


def _advice(family: Family) -> str:
    return f"This model's settings are {', '.join(family.ADJUSTABLE)}."


def _most_placeholders(plan: Plan) -> int:
    return max(tile.columns * tile.rows for tile in plan.tiles)
