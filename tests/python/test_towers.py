"""Each family's pictures against transformers, from the file to the logits."""

import pytest

import anybit
from oracle import relative_error
from towers import TOWERS, TWO, logits_after, oracle_logits_after, save_tower

pytestmark = pytest.mark.filterwarnings("error:.*has no place")


@pytest.mark.parametrize("name", TOWERS)
def test_two_pictures_of_odd_sizes(tmp_path, name):
    length, wanted = oracle_logits_after(*save_tower(tmp_path, name), TWO)
    for backend in ("cpu", "reference"):
        model = anybit.load(tmp_path, quant="none", precision="exact", backend=backend)
        own_length, got = logits_after(model, TWO)
        assert own_length == length
        assert relative_error(got, wanted) < 1e-4
