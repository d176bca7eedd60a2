"""The parts of the check, in the order of what they teach. Those that share compiled programs stand together."""

from dataclasses import dataclass

RUN_SECONDS = 465
"""The default for one run. All the parts fit in three."""


@dataclass(frozen=True)
class Part:
    module: str
    function: str
    seconds: float
    """Its share of the time, over all runs. It gets more only when no other part has a use for it."""
    starts_engines: bool = False
    """Starting is most of its cost, so it begins only if its whole share is left, and then runs to its end."""
    is_search: bool = False
    """A candidate that fails is only one less to choose from. Its module has `tile_files`."""


def _own(name: str) -> str:
    return f"{__package__}.{name}"


PARTS = {
    "check": Part(_own("kernel_check"), "check", 60),
    "engine": Part(_own("engine_check"), "speed", 190, starts_engines=True),
    "profile": Part(_own("profile_check"), "profile", 45, starts_engines=True),
    "faults": Part(_own("fault_check"), "faults", 85, starts_engines=True),
    "matmul": Part(_own("matmul_check"), "check", 70),
    "accuracy": Part(_own("accuracy_check"), "accuracy", 130, starts_engines=True),
    "full-card": Part(_own("engine_check"), "full_card", 200, starts_engines=True),
    "options": Part(_own("engine_check"), "options", 120, starts_engines=True),
    "time": Part(_own("kernel_check"), "time", 50),
    "matmul-time": Part(_own("matmul_check"), "time", 50),
    "tower": Part(_own("tower_check"), "time", 40),
    "cp-async": Part(_own("kernel_check"), "cp_async", 40),
    "matmul-cp-async": Part(_own("matmul_check"), "cp_async", 30),
    "tune": Part(_own("kernel_check"), "tune", 100, is_search=True),
    "matmul-tune": Part(_own("matmul_check"), "tune", 120, is_search=True),
}
DESCRIBE_DEVICE = Part(_own("driver.device"), "describe", 15)
"""Every run begins with this."""
