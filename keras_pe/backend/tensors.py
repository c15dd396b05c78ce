"""What can be known about a tensor and the graph that it is in."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import ops

Tensor: TypeAlias = Any
Shape: TypeAlias = Sequence[Any]

NAME = keras.backend.backend()
#: Whether `compile_function` builds a graph per input shape, so that shapes are worth rounding.
COMPILES = NAME != "torch"

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch


def dtype_of(x: Tensor) -> str:
    return keras.backend.standardize_dtype(x.dtype)


def is_float(x: Tensor) -> bool:
    return "float" in dtype_of(x)


def wide(dtype: str) -> str:
    """The dtype for steps that half precision would spoil."""
    return "float64" if dtype == "float64" else "float32"


def is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def size(x: Tensor, axis: int) -> int | Tensor:
    """The size of an axis: a Python integer where it is static, else an int32 scalar."""
    dimension = ops.shape(x)[axis]
    return dimension if isinstance(dimension, int) else ops.cast(dimension, "int32")


def shape(x: Tensor) -> Shape:
    return x.shape if NAME == "torch" else ops.shape(x)


def known(x: Any) -> np.ndarray | None:
    """The value of `x`, or None while a graph is being traced."""
    if isinstance(x, int | float | np.ndarray | np.generic):
        return np.asarray(x)
    if isinstance(x, keras.KerasTensor):
        return None
    if NAME == "torch":
        return None if torch_is_tracing() or x.is_meta else to_numpy(x)
    if NAME == "jax" and isinstance(x, jax.core.Tracer):
        return None
    if NAME == "tensorflow" and not tf.executing_eagerly():
        return None
    return to_numpy(x)


def to_numpy(x: Tensor) -> np.ndarray:
    return x.numpy(force=True) if NAME == "torch" else ops.convert_to_numpy(x)


def is_ragged(x: Any) -> bool:
    if NAME == "torch" and isinstance(x, torch.Tensor):
        return x.is_nested
    return not isinstance(x, np.ndarray) and bool(
        getattr(x, "ragged", False) or getattr(x, "ragged_rank", None)
    )


def on_cpu(x: Tensor) -> bool:
    """Only torch looks at `x`. The other backends use an accelerator if they have one."""
    if NAME == "torch":
        return x.is_cpu
    if NAME == "jax":
        return jax.default_backend() == "cpu"
    return not (tf.config.get_visible_devices("GPU") or tf.config.get_visible_devices("TPU"))


def is_inferring_shapes() -> bool:
    """Whether Keras is running `call` on torch with made-up sizes for the unknown ones."""
    return NAME == "torch" and ops.convert_to_tensor(0).is_meta


def torch_is_tracing() -> bool:
    """Whether torch is recording a graph, to compile or to export."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_tracing_for_onnx() -> bool:
    """Whether torch is recording a graph for ONNX, which lacks some of its operations."""
    return NAME == "torch" and torch.jit.is_tracing()
