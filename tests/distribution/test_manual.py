"""The examples of docs/distribution.md run on four virtual devices."""

import re

import pytest

from tests.helpers import ROOT, python

pytestmark = pytest.mark.once
BLOCKS = re.findall(
    r"^```py\n(.*?)^```", (ROOT / "docs/distribution.md").read_text("utf-8"), re.S | re.M
)
TRAINED = "assert np.isfinite(model.history.history['loss']).all()\n"


def test_on_jax():
    blocks = [block + TRAINED for block in BLOCKS if "tensorflow" not in block]
    assert len(blocks) >= 2
    output = python(
        "".join(blocks) + "print(len(model.weights[0].value.devices()))",
        without=["tensorflow"],
        KERAS_BACKEND="jax",
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="4",
    )
    assert output.splitlines()[-1] == "4"


def test_on_tensorflow():
    four_devices = (
        "import tensorflow as tf\n"
        "[cpu] = tf.config.list_physical_devices('CPU')\n"
        "parts = [tf.config.LogicalDeviceConfiguration()] * 4\n"
        "tf.config.set_logical_device_configuration(cpu, parts)\n"
        "names = [device.name for device in tf.config.list_logical_devices()]\n"
    )
    imports_and_data = BLOCKS[0].partition("keras.distribution")[0]
    [block] = [block for block in BLOCKS if "tensorflow" in block]
    # By itself the strategy takes every GPU, but only one CPU.
    block = block.replace("MirroredStrategy()", "MirroredStrategy(names)")
    replicas = "print(model.distribute_strategy.num_replicas_in_sync)"
    output = python(
        four_devices + imports_and_data + block + TRAINED + replicas,
        without=["jax"],
        KERAS_BACKEND="tensorflow",
        CUDA_VISIBLE_DEVICES="",
    )
    assert output.splitlines()[-1] == "4"
