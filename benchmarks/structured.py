"""What a JSON schema costs: 16 streams with and without one, at equal token counts, in alternating rounds.

python benchmarks/structured.py
"""

import argparse
import json
import time
from statistics import median

from jaxserve import LLM, SamplingParams, StructuredOutputsParams

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "pilot", "cook"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "hobbies"],
    "additionalProperties": False,
}
# Too long to finish, so that every stream runs to max_tokens.
PEOPLE = {"type": "array", "items": PERSON, "minItems": 1000}


def tokens_per_second(llm: LLM, streams: int, tokens: int, schema: dict | None) -> float:
    wanted = StructuredOutputsParams(json=schema) if schema else None
    chats = [[{"role": "user", "content": f"List the people of village {n} in JSON."}] for n in range(streams)]
    params = [
        SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0.7, seed=seed, structured_outputs=wanted)
        for seed in range(streams)
    ]
    started = time.perf_counter()
    outputs = llm.chat(chats, params, use_tqdm=False)
    seconds = time.perf_counter() - started
    if any(output.error or len(output.outputs[0].token_ids) != tokens for output in outputs):
        raise SystemExit("A stream failed or ended early, so the rounds are not comparable.")
    return streams * tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=6)
    parsed = parser.parse_args()
    schemas = {"plain": None, "schema": PEOPLE}
    rounds: list[dict[str, float]] = []
    with LLM(parsed.model, standby_core=False, disable_log_stats=True) as llm:
        for schema in schemas.values():
            tokens_per_second(llm, parsed.streams, 8, schema)
        for number in range(parsed.rounds):
            order = sorted(schemas, reverse=number % 2 == 1)
            rounds.append(
                {name: tokens_per_second(llm, parsed.streams, parsed.tokens, schemas[name]) for name in order}
            )
            print({name: round(rounds[-1][name], 1) for name in schemas}, flush=True)
    medians = {name: round(median(rates[name] for rates in rounds), 1) for name in schemas}
    lost = median(1 - rates["schema"] / rates["plain"] for rates in rounds)
    print(json.dumps(medians | {"percent_lost": round(100 * lost, 1)}))


if __name__ == "__main__":
    main()
