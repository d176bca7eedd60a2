"""Lets the GPU kernels read files of tuned tiles that are not in the package."""

from contextlib import contextmanager
from unittest import mock

from jaxserve.pallas_kernels import tuning


@contextmanager
def installed(files, folder):
    """`files` maps paths within the package to their texts, and `folder` stands in for the package."""
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    tuning.tuned_tiles.cache_clear()
    try:
        with mock.patch.object(tuning, "PACKAGE", folder):
            yield
    finally:
        tuning.tuned_tiles.cache_clear()
