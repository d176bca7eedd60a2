"""The files of tuned tiles, and the rows of the architectures."""

import pytest

from jaxserve.pallas_kernels.gpus import ARCHITECTURES, architecture_of
from jaxserve.pallas_kernels.tuning import tuned_file, tuned_tiles
from tests.tuned_files import installed

ENTRIES = {"small": {"rows": 16}}


def test_tuned_tiles_are_read_by_their_own_kernel_and_architecture_alone(tmp_path):
    with installed(tuned_file("attention", ENTRIES, compute_capability=90, card="H100"), tmp_path):
        assert tuned_tiles("attention", 90) == ENTRIES
        assert tuned_tiles("attention", 80) == tuned_tiles("matmul", 90) == {}


def test_a_file_of_another_version_is_refused_by_name(tmp_path):
    [path] = tuned_file("attention", ENTRIES, compute_capability=90, card="H100")
    with installed({path: '{"version": 2}'}, tmp_path), pytest.raises(ValueError, match=r"sm90\.json has version 2"):
        tuned_tiles("attention", 90)


@pytest.mark.parametrize(("card", "row"), [(87, 86), (100, 100), (103, 100), (121, 120), (110, 86), (75, 86)])
def test_a_card_takes_its_own_row_or_its_generations_or_the_smallest(card, row):
    assert architecture_of(card) is ARCHITECTURES[row]
