"""Where a core that obeys a FaultFolder starts."""

import importlib

from jaxserve.runtime import process

faulty_core = process.import_quickly(lambda: importlib.import_module("jaxserve.bench.chaos.faulty_core"))
process.main(lambda: faulty_core.start, faulty_core.FaultyCore)
