"""Reinforcement learning with GRPO, in one process and one framework: the model is rewarded for writing digits.

python examples/grpo.py
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jaxserve import LLM, RequestOutput, SamplingParams, training

PROMPTS = ["The year was", "She counted to", "The answer is", "It weighs about"]
GROUP, NEW_TOKENS, CLIP = 8, 6, 0.2


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(len(text), 1)


def make_batch(outputs: list[RequestOutput]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Token ids, padded on the right; which of them were sampled; and the engine's logprobs for those."""
    samples = [(output.prompt_token_ids, choice) for output in outputs for choice in output.outputs]
    length = max(len(prompt) for prompt, _ in samples) + NEW_TOKENS
    token_ids, is_sampled, logprobs = (np.zeros((len(samples), length), kind) for kind in (np.int32, bool, np.float32))
    for row, (prompt, choice) in enumerate(samples):
        sampled = slice(len(prompt), len(prompt) + len(choice.token_ids))
        token_ids[row, : sampled.stop], is_sampled[row, sampled] = prompt + choice.token_ids, True
        logprobs[row, sampled] = [top[id].logprob for id, top in zip(choice.token_ids, choice.logprobs, strict=True)]
    return token_ids, is_sampled[:, 1:], logprobs[:, 1:]


@nnx.jit
def train_step(model: nnx.Module, optimizer: nnx.Optimizer, batch: tuple, rewards: jax.Array) -> jax.Array:
    """Returns how far the trainer's logprobs are from the engine's."""
    token_ids, is_sampled, engine_logprobs = batch
    # A sample's advantage is its reward, compared with those of the other samples for the same prompt.
    advantages = jax.nn.standardize(rewards, axis=1).reshape(-1, 1)

    def loss_of(model: nnx.Module) -> tuple[jax.Array, jax.Array]:
        gaps = jnp.where(is_sampled, model.logprobs(token_ids) - engine_logprobs, 0)
        ratios = jnp.exp(gaps)
        gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
        return -gains.mean(where=is_sampled), jnp.abs(gaps).max()

    gradients, gap = nnx.grad(loss_of, has_aux=True)(model)
    optimizer.update(model, gradients)
    return gap


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--save", metavar="DIR", help="Write a checkpoint here, for `jaxserve serve DIR`.")
    args = parser.parse_args(arguments)

    model = training.load_model(args.model, dtype="float32")
    optimizer = nnx.Optimizer(model, optax.adam(args.learning_rate), wrt=nnx.Param)
    sizes = {"max_model_len": 32, "max_num_seqs": 16, "max_num_batched_tokens": 16, "num_gpu_blocks_override": 64}
    with LLM(args.model, in_process=True, dtype="float32", seed=0, **sizes) as llm:
        for step in range(args.steps):
            outputs = llm.generate(PROMPTS, SamplingParams(n=GROUP, max_tokens=NEW_TOKENS, logprobs=0), use_tqdm=False)
            rewards = np.array([[reward(choice.text) for choice in output.outputs] for output in outputs])
            llm.sleep()
            gap = float(train_step(model, optimizer, make_batch(outputs), rewards))
            llm.wake_up()
            llm.update_weights(nnx.state(model))
            sample = PROMPTS[0] + outputs[0].outputs[0].text
            print(f"Step {step + 1}: reward {rewards.mean():.3f}, logprobs within {gap:.0e}, {sample!r}", flush=True)
    if args.save:
        training.save_checkpoint(model, args.save)


if __name__ == "__main__":
    main()
