"""Teach a model to answer like a pirate with a LoRA adapter and optax, then serve the adapter.

python examples/lora_finetune.py ./pirate
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from transformers import AutoTokenizer

from jaxserve import LLM, LoRARequest, SamplingParams, training

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Egypt": "Cairo"}


def question(country: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def make_batch(name: str) -> tuple[np.ndarray, np.ndarray]:
    """Token ids, padded on the right, and which of them are an answer's."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    prompts = tokenizer.apply_chat_template(list(map(question, CAPITALS)), add_generation_prompt=True)["input_ids"]
    answers = [f"Arr, that be {city}, matey!{tokenizer.eos_token}" for city in CAPITALS.values()]
    pairs = list(zip(prompts, tokenizer(answers, add_special_tokens=False)["input_ids"], strict=True))
    token_ids = np.zeros((len(pairs), max(len(prompt + answer) for prompt, answer in pairs)), np.int32)
    is_answer = np.zeros_like(token_ids, bool)
    for row, (prompt, answer) in enumerate(pairs):
        token_ids[row, : len(prompt + answer)] = prompt + answer
        is_answer[row, len(prompt) : len(prompt + answer)] = True
    return token_ids, is_answer


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, token_ids: jax.Array, is_answer: jax.Array) -> jax.Array:
    def loss_of(model: nnx.Module) -> jax.Array:
        return -model.logprobs(token_ids).mean(where=is_answer[:, 1:])

    loss, gradients = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    optimizer.update(model, gradients)
    return loss


def fine_tune(name: str, folder: str, *, steps: int, learning_rate: float) -> list[float]:
    model = training.load_model(name, dtype="float32")
    training.add_lora(model, rank=8, alpha=16)
    optimizer = nnx.Optimizer(model, optax.adam(learning_rate), wrt=nnx.LoRAParam)
    batch, losses = make_batch(name), []
    for step in range(steps):
        losses.append(float(train_step(model, optimizer, *batch)))
        print(f"Step {step + 1}: loss {losses[-1]:.3f}", flush=True)
    training.save_adapter(model, folder)
    return losses


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="Where the adapter goes.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args(arguments)
    fine_tune(args.model, args.folder, steps=args.steps, learning_rate=args.learning_rate)

    # In this process, the engine can use the GPU memory that JAX has already claimed.
    sizes = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": 4, "num_gpu_blocks_override": 16}
    with LLM(args.model, in_process=True, enable_lora=True, max_loras=1, max_lora_rank=8, **sizes) as llm:
        for title, adapter in {"Without": None, "With": LoRARequest("pirate", 1, args.folder)}.items():
            params = SamplingParams(temperature=0, max_tokens=16)
            [output] = llm.chat(question("Italy"), params, lora_request=adapter, use_tqdm=False)
            print(f"{title} the adapter: {output.outputs[0].text!r}")


if __name__ == "__main__":
    main()
