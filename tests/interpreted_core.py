"""A core whose attention is the GPU kernel, run in Pallas's interpreter."""

from functools import partial

from jaxserve.pallas_kernels.attention.gpu_tiles import Tile, Tiles
from jaxserve.pallas_kernels.attention.kernel import PallasAttention
from jaxserve.runtime import process
from jaxserve.runtime.startup import startup
from tests.gpu_support import install_interpreter_shims

if __name__ == "__main__":
    tiles = Tiles(keys=32, decode=Tile(rows=16, stages=2, blocks=1), prefill=Tile(rows=64, stages=2, blocks=1))
    kernel = PallasAttention(compute_capability=90, tiles=tiles, interpret=install_interpreter_shims())
    process.main(lambda: partial(startup.start, kernel=kernel))
