"""Stream one answer as it is written, while the engine works on others beside it.

python examples/async_streaming.py [MODEL]
"""

import asyncio
import sys

from jaxserve import AsyncEngineArgs, AsyncLLMEngine, RequestOutputKind, SamplingParams


async def complete(engine: AsyncLLMEngine, prompt: str, *, show: bool = False) -> str:
    params = SamplingParams(temperature=0, max_tokens=32, output_kind=RequestOutputKind.DELTA)
    text = ""
    async for output in engine.generate(prompt, params, request_id=prompt):
        text += output.outputs[0].text
        if show:
            print(output.outputs[0].text, end="", flush=True)
    return text


async def main(model: str) -> None:
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs(model))
    try:
        prompts = ["The largest planet is", "To make tea, first"]
        others = asyncio.gather(*(complete(engine, prompt) for prompt in prompts))
        print("Once upon a time", end="")
        await complete(engine, "Once upon a time", show=True)
        print()
        for prompt, text in zip(prompts, await others, strict=True):
            print(f"{prompt} -> {text!r}")
    finally:
        engine.shutdown()


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"))
