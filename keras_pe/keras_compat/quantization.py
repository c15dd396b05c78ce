"""Keras's calibrated quantization modes, which have no public way to be set up again."""

import keras

from keras_pe.keras_compat.layers import set_own_policy

CALIBRATED_MODES = ("gptq", "awq")


def is_being_calibrated(layer: keras.Layer) -> bool:
    """Whether Keras is watching the inputs of `layer`, which must therefore be called."""
    return getattr(layer, "_calibration_capture", None) is not None or "call" in vars(layer)


def make_calibrated_weights(layer: keras.Layer, policy: keras.DTypePolicy) -> None:
    """Gives a built projection the weights that calibration would, for loading into."""
    mode, shape = policy.quantization_mode, tuple(layer._kernel.shape)
    del layer._kernel
    set_own_policy(layer, policy)
    layer._tracker.unlock()
    layer.quantized_build(shape, mode, None)
    layer._tracker.lock()
    setattr(layer, f"is_{mode}_calibrated", True)  # Keras 3.15 asks for it.


def prepare_saving(layer: keras.Layer) -> None:
    """Keras 3.15 leaves the zero points of a calibrated layer out of a file, which ruins it."""
    if layer.quantization_mode in CALIBRATED_MODES and keras.version().startswith("3.15."):
        vars(layer)["_get_kernel_with_merged_lora"] = lambda: (None, None, layer.kernel_zero)
