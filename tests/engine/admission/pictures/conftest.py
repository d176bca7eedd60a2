from functools import cache

import pytest

from tests.pictures import Front, save_without_weights


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda family: save_without_weights(family, tmp_path_factory.mktemp("sees")))


@pytest.fixture(scope="session")
def qwen(folder_of):
    """It leaves a picture of 16 by 24 pixels at its size."""
    with Front(folder_of("qwen3-vl")) as front:
        yield front
