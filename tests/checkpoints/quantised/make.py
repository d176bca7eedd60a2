"""Make the quantised fixtures beside this file: `python make.py NAME...`, where a name is a fixture's folder.

Use an environment apart from the project's. No GPU is needed.

    pip install torch==2.14.1 torchvision==0.29.2 transformers==5.27.1 accelerate==1.16.0
    pip install gptqmodel==7.7.0 compressed-tensors==0.21.0 nvidia-modelopt==0.49.0

`ct-int4-actorder` needs compressed-tensors==0.13.0 instead: 0.21.0 no longer has group act-order.
"""

import argparse
import importlib
import tempfile
import zlib
from pathlib import Path

import plain
import torch

WRITERS = {"awq": "by_gptqmodel", "gptq": "by_gptqmodel", "modelopt": "by_modelopt"}


def make(name):
    # Imported late, so that a fixture needs only its own library.
    recipes = importlib.import_module(WRITERS.get(name.partition("-")[0], "by_compressed_tensors"))
    recipe = getattr(recipes, name.replace("-", "_"))
    torch.manual_seed(zlib.crc32(name.encode()))
    with tempfile.TemporaryDirectory() as written:
        config, weights = recipe(Path(written))
        plain.publish(name, Path(written), config, weights)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", metavar="NAME")
    for name in parser.parse_args().names:
        make(name)
