"""What jaxserve knows of each architecture of NVIDIA GPU, by compute capability. It imports no JAX."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Architecture:
    multiprocessors: int
    """Of its largest common card. A card with fewer only takes more turns."""
    shared_kib: int
    """Shared memory on each multiprocessor."""
    pcie_generation: int
    """Of its cards' 16 lanes to the host."""
    cards: dict[str, int]
    """Each card's memory in MiB, as nvidia-smi reports it."""


ARCHITECTURES = {
    80: Architecture(
        multiprocessors=108, shared_kib=164, pcie_generation=4, cards={"A100-40GB": 40960, "A100-80GB": 81920}
    ),
    86: Architecture(
        multiprocessors=84,
        shared_kib=100,
        pcie_generation=4,
        cards={"A10": 23028, "A10G": 23028, "A40": 46068, "A6000": 49140, "RTX3080": 10240, "RTX3090": 24576},
    ),
    89: Architecture(
        multiprocessors=128,
        shared_kib=100,
        pcie_generation=4,
        cards={"L4": 23034, "L40S": 46068, "RTX4080": 16376, "RTX4090": 24564},
    ),
    90: Architecture(
        multiprocessors=132, shared_kib=228, pcie_generation=5, cards={"H20": 97871, "H100": 81559, "H200": 143771}
    ),
    100: Architecture(multiprocessors=148, shared_kib=228, pcie_generation=5, cards={"B200": 183359, "GB200": 189471}),
    120: Architecture(
        multiprocessors=170,
        shared_kib=100,
        pcie_generation=5,
        cards={"RTX5080": 16303, "RTX5090": 32607, "RTXPRO6000": 97887},
    ),
}


def architecture_of(compute_capability: int) -> Architecture:
    """A card without a row takes that of its generation's last one, as sm_103 takes sm_100's, or else the smallest."""
    relatives = [known for known in ARCHITECTURES if compute_capability // 10 * 10 <= known <= compute_capability]
    return ARCHITECTURES[max(relatives, default=86)]
