import asyncio

from jaxserve import AsyncEngineArgs, AsyncLLMEngine, RequestOutputKind, SamplingParams


async def main():
    engine = AsyncLLMEngine.from_engine_args(AsyncEngineArgs("HuggingFaceTB/SmolLM2-135M-Instruct"))
    params = SamplingParams(max_tokens=32, output_kind=RequestOutputKind.DELTA)
    async for output in engine.generate("Once upon a time", params, request_id="1"):
        print(output.outputs[0].text, end="", flush=True)


asyncio.run(main())
