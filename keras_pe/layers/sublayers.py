"""Making, finding and applying the stock Keras layers that hold our weights."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.base import register


def fresh_initializer(initializer: Any, name: str) -> Any:
    """A copy of `initializer` that draws its own numbers, reproducibly if it has a seed."""
    if not isinstance(initializer, keras.initializers.Initializer):
        return initializer
    config = initializer.get_config()
    if isinstance(config.get("seed"), int):
        config["seed"] = zlib.crc32(f"{config['seed']}/{name}".encode()) >> 1
    return type(initializer).from_config(config)


def is_plain(layer: keras.layers.Layer) -> bool:
    """Whether the layer's weights may be used directly. Quantization and LoRA need its `call`."""
    return layer.quantization_mode is None and not layer.lora_enabled


def project(layer: keras.layers.Layer, x: Tensor, input_axes: int = 1) -> Tensor:
    """Applies a `Dense` or `EinsumDense` to `(batch, length, ...)` as one flat matrix product."""
    flat = _flat_weights(layer, input_axes, x.dtype)
    if flat is None:
        return ops.cast(layer(x), x.dtype)
    kernel, bias, outer, activation = flat
    if input_axes > 1:
        x = backend.reshape(x, (*backend.shape(x)[:2], kernel.shape[0]))
    y = backend.linear(x, kernel, bias, activation)
    return y if len(outer) == 1 else backend.reshape(y, (*backend.shape(x)[:2], *outer))


@backend.once_per_call
def _flat_weights(layer: keras.layers.Layer, input_axes: int, dtype: Any) -> Any:
    """The kernel as a matrix, the bias as a vector, the shape of an output, and the activation."""
    if not is_plain(layer):
        return None
    kernel, bias = backend.cast(layer.kernel, dtype), layer.bias
    bias = None if bias is None else backend.cast(bias, dtype)
    inner, outer = tuple(kernel.shape[:input_axes]), tuple(kernel.shape[input_axes:])
    if len(inner) + len(outer) > 2:
        kernel = backend.reshape(kernel, (math.prod(inner), math.prod(outer)))
    if bias is not None and len(outer) > 1:
        bias = backend.reshape(bias, (-1,))
    return kernel, bias, outer, layer.activation


@register
class LayerNormalization(keras.layers.LayerNormalization):
    """Keras's layer, over the last axis, in a form that every export format takes."""

    def call(self, inputs: Tensor) -> Tensor:
        return backend.layer_norm(inputs, self)


@register
class RMSNormalization(keras.layers.RMSNormalization):
    """Keras's layer, over the last axis, in a form that every export format takes."""

    def call(self, x: Tensor) -> Tensor:
        wide = ops.cast(x, backend.wide(backend.dtype_of(x)))
        inverse = ops.rsqrt(ops.mean(wide * wide, axis=-1, keepdims=True) + self.epsilon)
        return ops.cast(wide * inverse * ops.cast(self.scale, wide.dtype), x.dtype)


def built_norm(kind: str, use_bias: bool, width: int, **kwargs: Any) -> keras.layers.Layer:
    if kind == "rms":
        layer = RMSNormalization(**kwargs)
    else:
        layer = LayerNormalization(center=use_bias, **kwargs)
    layer.supports_masking = True
    layer.build((None, None, width))
    return layer


def walk(root: keras.layers.Layer) -> dict[str, keras.layers.Layer]:
    """Every layer inside `root`, and `root` itself, each once, by its path of names."""
    found: dict[int, tuple[str, keras.layers.Layer]] = {}

    def visit(layer: keras.layers.Layer, path: str) -> None:
        if id(layer) not in found:
            found[id(layer)] = (path, layer)
            children = {id(child): child for child in _layers_in(list(vars(layer).values()))}
            names: list[str] = []
            for child in sorted(children.values(), key=lambda child: child.name):
                repeats = names.count(child.name)
                names.append(child.name)
                visit(child, f"{path}/{child.name}" + "'" * repeats)

    visit(root, "")
    return dict(found.values())


def _layers_in(value: Any) -> Iterator[keras.layers.Layer]:
    if isinstance(value, keras.layers.Layer):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(item)
