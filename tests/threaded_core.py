"""The real core in a thread of the test's process, which spares an engine the seconds of importing JAX."""

from jaxserve.engine.cores import launcher
from jaxserve.engine.cores.thread import CoreThread
from jaxserve.runtime.scheduling.buckets import Ladder


def install(monkeypatch):
    monkeypatch.setattr(launcher, "CoreProcess", lambda placement, stores: CoreThread())
    monkeypatch.setattr(Ladder, "up_to", lambda largest, **_: Ladder((largest,)))
