"""Checks an adapter against the model before any request may use it."""

import os
from functools import lru_cache

from jaxserve.config import EngineArgs
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.files import adapter_files
from jaxserve.files.adapter_files import LoRARequest
from jaxserve.files.model_files import ModelFiles
from jaxserve.protocol.messages import Adapter


class AdapterChecker:
    """Safe to call from any thread. The first sight of an adapter reads all of it, so keep that off the event loop."""

    def __init__(self, args: EngineArgs, adaptable: dict[str, tuple[int, int]]) -> None:
        self._args, self._adaptable = args, adaptable
        self._find, self._check = lru_cache(1024)(self._find_afresh), lru_cache(1024)(self._check_afresh)

    def __call__(self, request: LoRARequest | None) -> Adapter | None:
        if request is None:
            return None
        if not self._args.enable_lora:
            raise InvalidRequestError("A LoRA adapter needs an engine with enable_lora set.", "lora_request")
        if not (isinstance(request, LoRARequest) and isinstance(request.lora_path, str | os.PathLike)):
            raise InvalidRequestError.expected("lora_request", "a LoRARequest with a lora_path", request)
        try:
            folder = self._find(os.fspath(request.lora_path))
            self._check(folder, stamp := adapter_files.stamp(folder))
        except StartupError as error:
            problem = f"The adapter {brief(request.lora_name)} cannot be used. {error}"
            raise InvalidRequestError(problem, "lora_request") from error
        return Adapter(name=str(request.lora_name), folder=folder, stamp=stamp)

    def _find_afresh(self, name: str) -> str:
        files = ModelFiles.find(name, download_dir=self._args.download_dir, required=adapter_files.CONFIG)
        for filename in adapter_files.CONFIG, adapter_files.WEIGHTS:
            files.fetch(filename)
        return files.folder

    def _check_afresh(self, folder: str, stamp: bytes) -> None:
        for module, (down, up) in adapter_files.read_updates(folder).items():
            if module not in self._adaptable:
                raise StartupError(
                    f"It changes {brief(module)}. Only this model's linear modules can be adapted, "
                    "and not its experts, its embedding or its head."
                )
            if (shape := (len(up), down.shape[1])) != self._adaptable[module]:
                raise StartupError(
                    f"It takes {module} to be {list(shape)}, and this model's is {list(self._adaptable[module])}. "
                    "It was trained for another model."
                )
            if len(down) > self._args.max_lora_rank:
                raise StartupError(
                    f"Its rank is {len(down)}, and max_lora_rank is {self._args.max_lora_rank}. Raise it."
                )
