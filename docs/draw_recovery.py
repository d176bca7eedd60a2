"""Kills a real core under eight streams, and draws the README's picture of it. Run it on an idle machine."""

import asyncio
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import psutil

from jaxserve.bench.figures.harness import EVERY_TOKEN, Setup, longest_wait, serving

PICTURE = Path(__file__).parent / "reference/core-kill.png"


async def main() -> None:
    async with serving(Setup(), fields=EVERY_TOKEN) as server:
        core = psutil.Process(server.process.core_pids[0])
        running = await server.start_streams(8, 60)
        core.kill()
        killed_at = time.monotonic()
        streams = await running
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    times = [np.array(stream.chunk_times) - killed_at for stream in streams]
    axes.eventplot(times, lineoffsets=range(1, 9), linelengths=0.7, lw=0.8)
    axes.axvline(0, color="C3", label="SIGKILL")
    axes.legend(loc="upper left", framealpha=1)
    total = sum(stream.output_tokens for stream in streams)
    title = f"Each mark is a token. After a pause of {longest_wait(streams):.2f} s, all {total} arrive."
    axes.set(xlabel="Seconds from the kill", ylabel="Stream", yticks=range(1, 9), ylim=(0.3, 9.8), title=title)
    figure.savefig(PICTURE, dpi=110)


if __name__ == "__main__":
    asyncio.run(main())
