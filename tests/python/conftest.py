import os

import pytest
from hypothesis import settings

from anybit.hub import resolve
from checkpoints import GPT2, SMOLLM, write_tiny_llama
from mock_hub import MockHub

# In this process bitsandbytes is the oracle, so the adapter stays out of it.
os.environ["ANYBIT_DISABLE"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def smollm():
    return resolve(SMOLLM)


@pytest.fixture(scope="session", params=[SMOLLM, GPT2], ids=["smollm", "gpt2"])
def real_checkpoint(request):
    return resolve(request.param)


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "hub") as server:
        yield server
        server.shutdown()


@pytest.fixture
def tiny(tmp_path):
    """A small checkpoint that a test may damage."""
    return write_tiny_llama(tmp_path / "tiny model é")
