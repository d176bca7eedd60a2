"""What the routes share in the front: the engine, the budget, the readers, and the adapters that are loaded."""

import logging
import os
import time

from jaxserve.api.context import MOST_NOTICES, Context
from jaxserve.api.http.writing import Pacer
from jaxserve.api.intake.budget import Budget
from jaxserve.api.intake.readers import Readers
from jaxserve.api.spans import Spans
from jaxserve.config import ServerArgs
from jaxserve.engine.front import Front
from jaxserve.errors import InvalidRequestError, StartupError, brief
from jaxserve.files.adapter_files import LoRARequest
from jaxserve.text.dialect import Dialect

logger = logging.getLogger(__name__)

_ONCE = " This is said once."


class Service:
    def __init__(self, front: Front, args: ServerArgs) -> None:
        self.front = front
        self.model_names = args.served_model_name or [front.args.model]
        self.started_at = int(time.time())
        self.is_draining = False
        self.num_calls = 0
        """Those whose body has arrived, and whose reply has not ended."""
        self.num_held_back = 0
        """Sequences that wait in their calls, and that the engine does not know of yet."""
        from_environment = os.environ.get("JAXSERVE_API_KEY") or os.environ.get("VLLM_API_KEY")
        self.api_keys = args.api_key or ([from_environment] if from_environment else [])
        self.spans = Spans(args.otlp_traces_endpoint, self.model_names[0]) if args.otlp_traces_endpoint else None
        dialect = None
        if not front.args.skip_tokenizer_init and "generate" in front.admission.pooling.tasks:
            names = args.tool_call_parser, args.reasoning_parser
            dialect = Dialect.of(
                front.admission.tokenizer("messages"),
                front.args.chat_template,
                *names,
                pictures=front.admission.picture_tokens,
            )
        self.context = Context(
            admission=front.admission,
            dialect=dialect,
            has_tokenizer=not front.args.skip_tokenizer_init,
            info=front.info,
            args=args,
            model_names=self.model_names,
            lets_clients_go_first=front.args.scheduling_policy == "priority",
            keeps_prompts=front.args.incident_prompts,
            window=2 * front.max_num_seqs,
        )
        self.adapters = self.context.adapters
        self.budget = Budget(
            args,
            max_num_seqs=front.max_num_seqs,
            max_model_len=front.info.max_model_len,
            num_tenants=len(set(self.api_keys)),
            takes_pictures=front.admission.pictures is not None,
        )
        self.pacer = Pacer()
        self._already_logged: set[str] = set()
        try:
            for name, _, path in (entry.partition("=") for entry in args.lora_modules or ()):
                self.add_adapter(name, path)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from error
        self.readers = Readers(self.context, self.say_once)

    def add_adapter(self, name: str, path: str) -> None:
        if not (name.isprintable() and 0 < len(name) <= 256):
            raise InvalidRequestError.expected("lora_name", "1 to 256 printable characters", name)
        try:
            adapter = self.front.check_adapter(LoRARequest(name, 0, path))
        except InvalidRequestError as error:
            raise InvalidRequestError(str(error), "lora_path") from error
        if not adapter or name in self.model_names or self.adapters.setdefault(name, adapter) is not adapter:
            raise InvalidRequestError(f"A model or an adapter is already called {brief(name)}.", "lora_name")

    def say_once(self, notice: str) -> None:
        if notice not in self._already_logged and len(self._already_logged) < MOST_NOTICES:
            self._already_logged.add(notice)
            logger.warning("%s%s", notice.removesuffix(_ONCE), _ONCE)

    def close(self) -> None:
        self.readers.close()
