"""Making, finding and applying the stock Keras layers that hold our weights."""

import math
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.keras_compat.layers import sublayers
from keras_pe.keras_compat.quantization import is_being_calibrated
from keras_pe.layers.int8 import has_int8_product, int8_linear


def fresh_initializer(initializer: Any, name: str) -> Any:
    """A copy of `initializer` that draws its own numbers, reproducibly if it has a seed."""
    if not isinstance(initializer, keras.initializers.Initializer):
        return initializer
    config = initializer.get_config()
    if isinstance(config.get("seed"), int):
        config["seed"] = zlib.crc32(f"{config['seed']}/{name}".encode()) >> 1
    return type(initializer).from_config(config)


def has_lora(layer: keras.Layer) -> bool:
    return getattr(layer, "lora_enabled", False)  # In Keras 3.15 only some layers have the flag.


def is_plain(layer: keras.Layer) -> bool:
    """Whether the layer's weights may be used directly. Quantization and LoRA need its `call`."""
    return not (layer.quantization_mode or has_lora(layer) or is_being_calibrated(layer))


def is_stock(code: Any) -> bool:
    """Whether Keras or keras_pe defines this class or function."""
    return str(getattr(code, "__module__", "")).startswith(("keras.", "keras_pe."))


def is_seed(variable: keras.Variable) -> bool:
    return variable.name == "seed_generator_state"


def project(layer: keras.Layer, x: Tensor, input_axes: int = 1) -> Tensor:
    """Applies a `Dense` or `EinsumDense` to `(batch, length, ...)` as one flat matrix product."""
    flat = _flat_weights(layer, input_axes, x.dtype)
    if flat is None:
        return ops.cast(layer(x), x.dtype)
    kernel, scales, bias, outer, activation = flat
    if input_axes > 1:
        x = _reshape_features(x, (kernel.shape[0],))
    if scales is None:
        y = backend.linear(x, kernel, bias, activation)
    else:
        y = int8_linear(x, kernel, scales)
        y = backend.activate(activation, y if bias is None else y + bias)
    return y if len(outer) == 1 else _reshape_features(y, outer)


@backend.replaceable
def _reshape_features(x: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Reshapes the axes after batch and length."""
    batch, length = ops.shape(x)[:2]
    # With both sizes read from `x`, tf2onnx merges this reshape wrongly with the one before it.
    return backend.reshape(x, (batch, -1 if x.shape[1] is None else length, *sizes))


@backend.once_per_call
def _flat_weights(layer: keras.Layer, input_axes: int, dtype: Any) -> Any:
    """The kernel as a matrix, its int8 scales, the bias, an output's shape and the activation."""
    if not (is_plain(layer) or has_int8_product(layer)) or layer.activity_regularizer is not None:
        return None
    if layer.quantization_mode:
        kernel, scales = ops.convert_to_tensor(layer.kernel), ops.ravel(layer.kernel_scale)
    else:
        kernel, scales = backend.cast(layer.kernel, dtype), None
    bias = None if layer.bias is None else backend.cast(layer.bias, dtype)
    inner, outer = tuple(kernel.shape[:input_axes]), tuple(kernel.shape[input_axes:])
    if len(inner) + len(outer) > 2:
        kernel = backend.reshape(kernel, (math.prod(inner), math.prod(outer)))
    if bias is not None and len(outer) > 1:
        bias = backend.reshape(bias, (-1,))
    return kernel, scales, bias, outer, layer.activation


def attributes_of(layer: keras.Layer) -> dict[str, Any]:
    return {**vars(layer), **vars(layer).get("_modules", {})}  # torch keeps sub-layers apart.


def walk(root: keras.Layer) -> Iterator[tuple[str, keras.Layer, keras.Layer]]:
    """The path, the layer and its parent, for `root` and once for every layer inside it.

    As in weight files, a path is made of attribute names, and of class names for listed layers.
    """
    seen = set()

    def visit(path: str, layer: keras.Layer, parent: keras.Layer) -> Iterator[Any]:
        if id(layer) in seen:
            return
        seen.add(id(layer))
        yield path, layer, parent
        attributes = attributes_of(layer)
        names = {id(attributes[name]): name for name in sorted(attributes)}
        counts: Counter[str] = Counter()
        for child in sublayers(layer):
            kind = type(child).__name__
            yield from visit(
                f"{path}/{names.get(id(child), f'{kind}_{counts[kind]}')}", child, layer
            )
            counts[kind] += 1

    return visit("", root, root)


def layers_in(root: keras.Layer) -> list[keras.Layer]:
    """`root` and every layer inside it."""
    return [layer for _, layer, _ in walk(root)]


def set_trainable(root: keras.Layer, trainable: bool) -> None:
    """Freezes or thaws all of `root`. TensorFlow skips an assignment that keeps a layer's flag."""
    for layer in layers_in(root):
        type(layer).trainable.fset(layer, trainable)


def forget_compiled(root: keras.Layer) -> None:
    """Makes the models in `root` trace their functions again, after a change to their graph."""
    for layer in layers_in(root):
        if hasattr(layer, "revision"):
            layer.revision += 1
        if isinstance(layer, keras.Model):
            layer.train_function = layer.test_function = layer.predict_function = None
