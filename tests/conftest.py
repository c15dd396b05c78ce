import gc
import os

# The tests compile thousands of tiny programs, and optimizing those takes longer than running them.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Or the commands write to the home folder.
if wait := os.environ.get("HF_HUB_ETAG_TIMEOUT"):  # httpcore2 2.19 fails on more than 24 days.
    os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(wait), 86400))

import keras
import pytest
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "quick",
    max_examples=10 if keras.backend.backend() == "torch" else 5,  # Each shape is compiled.
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("thorough", settings.get_profile("quick"), max_examples=150)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="I/N runs every Nth test, from number I on")


def pytest_collection_modifyitems(config, items):
    index, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[index::count]


def pytest_unconfigure():
    gc.unfreeze()  # Or libraries report their frozen objects as leaks.


@pytest.fixture(autouse=True)
def clean_keras():
    keras.utils.set_random_seed(0)
    gc.freeze()  # Keras collects garbage for each layer that it quantizes.
    yield
    keras.config.set_dtype_policy("float32")
