"""The peak memory of `jaxserve run-batch` as its file grows, on the stand-in core, killed halfway and resumed.

python benchmarks/batch_memory.py
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from jaxserve.bench import standin_core


def write_input(path: Path, num_lines: int) -> None:
    with path.open("w") as file:
        for number in range(num_lines):
            messages = [{"role": "user", "content": f"Describe item {number} of the catalogue in a sentence."}]
            body = {"messages": messages, "max_tokens": 1 + number % 4, "ignore_eos": True}
            line = {"custom_id": f"{number:036}", "method": "POST", "url": "/v1/chat/completions", "body": body}
            print(json.dumps(line), file=file)


def peak_mib(command: list[str], output: Path, *, kill_at: int | None = None) -> float:
    """The front's high-water mark, by Linux's count. The core is another process, and never sees the file."""
    peak, num_results = 0.0, 0
    with output.open("rb") as results, subprocess.Popen(command, env=os.environ | standin_core.environment(1)) as job:
        while job.poll() is None:
            if found := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{job.pid}/status").read_text()):
                peak = int(found[1]) / 1024
            if kill_at and (num_results := num_results + results.read().count(b"\n")) >= kill_at:
                job.kill()
            time.sleep(0.02)
    if job.returncode != (-9 if kill_at else 0):
        raise SystemExit(f"The job ended with status {job.returncode}.")
    return round(peak, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lines", type=int, nargs="+", default=[5_000, 50_000, 200_000])
    parsed = parser.parse_args()
    for num_lines in parsed.lines:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            write_input(source, num_lines)
            output.touch()
            command = [sys.executable, "-m", "jaxserve", "run-batch", "-i", str(source), "-o", str(output)]
            command += ["--model", parsed.model, "--no-standby-core", "--disable-log-stats"]
            peaks = {"killed_mib": peak_mib(command, output, kill_at=num_lines // 2)}
            peaks["resumed_mib"] = peak_mib(command, output)
            with output.open() as results:
                answered = [int(result["custom_id"]) for result in map(json.loads, results) if not result["error"]]
            if answered != list(range(num_lines)):
                raise SystemExit("The output does not answer each custom_id once, in order.")
            print(json.dumps({"lines": num_lines, "output_mib": output.stat().st_size >> 20} | peaks), flush=True)


if __name__ == "__main__":
    main()
