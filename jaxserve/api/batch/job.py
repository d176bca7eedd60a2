"""Runs every line of the input that the output does not answer yet."""

import asyncio
import logging
import os
import sqlite3
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import msgspec

from jaxserve.api.batch.input_file import ID_PREFIX, InputFile, Line
from jaxserve.api.batch.ledger import Ledger
from jaxserve.api.batch.output_file import OutputFile
from jaxserve.api.batch.progress import Tally
from jaxserve.api.batch.routes import Routes
from jaxserve.api.batch.settings import adapter_stamps, stamp_of
from jaxserve.config import EngineArgs, ServerArgs
from jaxserve.engine.front import Front
from jaxserve.errors import StartupError

logger = logging.getLogger(__name__)

_MOST_BYTES_IN_FLIGHT = 64 << 20


def run_job(input_path: str, output_path: str, engine_args: EngineArgs, args: ServerArgs) -> int:
    """Returns the exit status. Both files are checked before the model loads."""
    if args.lora_modules and not engine_args.enable_lora:
        raise StartupError("lora_modules needs enable_lora.")
    if engine_args.scheduling_policy is None:  # Every line is its owner's, so any may go first.
        engine_args = replace(engine_args, scheduling_policy="priority")
    try:
        with ExitStack() as stack:
            lines = stack.enter_context(closing(InputFile(input_path, os.path.normpath(engine_args.model))))
            if os.path.exists(output_path) and os.path.samefile(input_path, output_path):
                raise StartupError(f"{output_path} is both the input and the output. Name another output.")
            ledger = stack.enter_context(closing(Ledger()))
            output = stack.enter_context(closing(OutputFile(output_path, ledger)))
            for line in lines:
                ledger.add(line)
            stock = output.resume()
            tally = Tally(ledger.num_lines, stock.num_answers)
            if tally.num_answered:
                logger.info("%s already answers %s requests.", output_path, f"{tally.num_answered:,}")
            if stock.num_removed:
                removed = f"{stock.num_removed:,}"
                logger.warning("%s of its answers are to lines that %s no longer has. They stay.", removed, input_path)
            job = _Job(output, tally)
            if stock.has_other_name or any(line and not line.problem for line in map(ledger.to_do, lines)):
                routes = Routes(stack.enter_context(closing(Front(engine_args))), args)
                stack.callback(routes.service.close)
                job.connect(routes)
            with tally:
                asyncio.run(job.run(filter(None, map(ledger.to_do, lines))))
            if tally.num_done < tally.num_lines:
                raise StartupError(f"{input_path} changed while the job ran. Run the same command to carry on.")
            output.finish()
    except sqlite3.OperationalError as error:
        problem = f"Cannot keep the job's index in the temporary folder: {error}. Set TMPDIR to one that has room."
        raise StartupError(problem) from error
    except KeyboardInterrupt:
        logger.info("Stopped. Run the same command to carry on.")
        raise
    logger.info("%s. The results are in %s.", tally, output_path)
    return 1 if tally.num_failed and not tally.num_answered else 0


class _Job:
    def __init__(self, output: OutputFile, tally: Tally) -> None:
        self._output, self._tally = output, tally
        self._routes: Routes | None = None
        self._num_lines = self._num_bytes = 0  # In flight.
        self._line_ended = asyncio.Event()

    def connect(self, routes: Routes) -> None:
        self._output.hold_to(stamp_of(routes.service), adapter_stamps(routes.service))
        self._routes = routes

    async def run(self, lines: Iterable[Line]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for line in lines:
                    if line.problem:
                        self._write(line, None, line.problem.body["error"])
                    elif self._routes:
                        while self._num_lines and self._is_full(self._routes.service.front):
                            self._line_ended.clear()
                            await self._line_ended.wait()
                        self._num_lines, self._num_bytes = self._num_lines + 1, self._num_bytes + len(line.body)
                        tasks.create_task(self._send(self._routes, line))
                    await asyncio.sleep(0)  # Lines begin in the order of the file.
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__

    def _is_full(self, front: Front) -> bool:
        """Twice what can run is enough to fill each slot the moment that it is free."""
        return self._num_lines >= 2 * front.max_num_seqs or self._num_bytes > _MOST_BYTES_IN_FLIGHT

    async def _send(self, routes: Routes, line: Line) -> None:
        request_id = "req_" + line.id.removeprefix(ID_PREFIX)
        answer = await routes.post(line.url, line.body, request_id)
        error = None if answer.status == 200 else msgspec.json.decode(answer.body)["error"]
        if error and answer.status == 503:  # No line is at fault, and every other one would fail too.
            raise StartupError(f"{error['message']} Run the same command to carry on.")
        response = {"status_code": answer.status, "request_id": request_id, "body": msgspec.Raw(answer.body)}
        self._write(line, response, error)
        self._num_lines, self._num_bytes = self._num_lines - 1, self._num_bytes - len(line.body)
        self._line_ended.set()

    def _write(self, line: Line, response: dict[str, Any] | None, error: dict[str, Any] | None) -> None:
        if error:
            message = f"Line {line.number}: {error['message']}"
            error = {"code": error.get("code") or error["type"], "message": message, "line": line.number}
        self._output.append(line, response, error)
        self._tally.count(error["message"] if error else None)
