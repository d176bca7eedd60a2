"""What a dataset is made from: the flags, the route, and the model's tokenizer if the dataset needs it."""

import random
from dataclasses import dataclass
from functools import cached_property

from jaxserve.bench.routes import Route
from jaxserve.bench.serve.given import Given
from jaxserve.bench.workloads import LETTERS_PER_TOKEN
from jaxserve.errors import StartupError
from jaxserve.files.model_files import ModelFiles
from jaxserve.text.tokenizer import Tokenizer

_VLLM_NUM_PROMPTS = 1000


@dataclass(kw_only=True)
class Setting:
    given: Given
    route: Route
    checkpoint: str
    vocab_size: int | None

    @property
    def count(self) -> int:
        return self.given.get("num_prompts", default=_VLLM_NUM_PROMPTS)

    @property
    def seed(self) -> int | None:
        """Without one, random prompts are new in each run, so that no run finds them cached."""
        return self.given.get("seed")

    @property
    def path(self) -> str:
        if "dataset_path" not in self.given:
            raise StartupError(f"--dataset-name {self.given.get('dataset_name')} needs --dataset-path.")
        return self.given.get("dataset_path")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.given.get("skip_tokenizer_init"):
            return None
        name = self.given.get("tokenizer", default=self.checkpoint)
        try:
            return Tokenizer(ModelFiles.find(name, required="tokenizer_config.json"))
        except StartupError as error:
            advice = "Name it with --tokenizer, or do without it with --skip-tokenizer-init."
            raise StartupError(f"This dataset needs the model's tokenizer. {advice} {error}") from None

    def count_tokens(self, text: str) -> int:
        return len(self.tokenizer.encode(text)) if self.tokenizer else -(-len(text) // LETTERS_PER_TOKEN)

    def shuffled[T](self, items: list[T]) -> list[T]:
        if not self.given.get("disable_shuffle"):
            random.Random(self.seed or 0).shuffle(items)
        return items
