"""Keeping Keras's padding mask across the operations of a functional model that drop it."""

from functools import reduce
from typing import Any

import keras

from keras_pe.backend import Tensor
from keras_pe.keras_compat.masks import get_mask, origin, with_mask

#: The operations that leave every token in its place, by their class names in `keras.ops`.
_PER_TOKEN_OPERATIONS = frozenset(
    """Add Subtract Multiply Divide TrueDivide DivideNoNan Negative Power Square Sqrt Rsqrt Abs
    Absolute Exp Log Log1p Sin Cos Tanh Sigmoid Relu LeakyRelu Gelu Silu Elu Selu Softplus Clip
    Maximum Minimum Where Cast Copy StopGradient NanToNum Normalize RMSNorm LayerNorm""".split()  # noqa: SIM905
)
_MERGES = (
    keras.layers.Add,
    keras.layers.Subtract,
    keras.layers.Multiply,
    keras.layers.Average,
    keras.layers.Maximum,
    keras.layers.Minimum,
)


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def padding_of(x: Tensor, *arguments: Tensor | None) -> Tensor | None:
    """The first mask among a call's `arguments`, else the one that `x` carries.

    Keras fills in no mask argument where a subclass overrides `call` without declaring one.
    """
    return first_given(*arguments, get_mask(x))


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The intersection of two masks, where None hides nothing."""
    return first_given(first, second) if first is None or second is None else first & second


def restore_mask(x: keras.KerasTensor) -> keras.KerasTensor:
    """`x`, carrying again a mask that it lost at an operation such as `embeddings * 8`."""
    sources, seen, waiting = [], set(), [(x, False)]
    while waiting:
        tensor, was_dropped = waiting.pop()
        if id(tensor) in seen or tensor.shape[1:-1] != x.shape[1:-1]:
            continue
        seen.add(id(tensor))
        operation, operands = origin(tensor)
        # The output of a nested model has its mask only when the model runs.
        if get_mask(tensor) is not None or isinstance(operation, keras.Model):
            sources += [tensor] if was_dropped else []
        elif _drops_mask(operation):
            waiting += [(operand, True) for operand in operands]
        elif isinstance(operation, keras.Layer) and _passes_mask_on(operation):
            waiting += [(operand, was_dropped) for operand in operands[:1]]
        elif type(operation).__name__ == "Matmul":
            waiting += [(operand, True) for operand in operands[:1] if len(operands) == 1]
    return RestoreMask()([x, *sources]) if sources else x


def _drops_mask(operation: Any) -> bool:
    name = type(operation).__name__
    if name == "Concatenate":
        return operation.axis in (-1, 2)
    if isinstance(operation, keras.Layer):
        return isinstance(operation, _MERGES)
    return name in _PER_TOKEN_OPERATIONS


def _passes_mask_on(layer: keras.Layer) -> bool:
    return layer.supports_masking and type(layer).compute_mask is keras.Layer.compute_mask


@keras.saving.register_keras_serializable(package="keras_pe")
class RestoreMask(keras.layers.Layer):
    """Returns its first input, with the tokens real that any of the others has as real."""

    def __init__(self, **kwargs: Any) -> None:
        with keras.RematScope(None):
            super().__init__(**{"autocast": False, **kwargs})

    def call(self, inputs: list[Tensor]) -> Tensor:
        return with_mask(inputs[0], None)

    def compute_mask(self, inputs: list[Tensor], mask: list[Tensor | None]) -> Tensor | None:
        masks = [m for m in mask if m is not None]
        return reduce(keras.ops.logical_or, masks) if masks else None

    def compute_output_spec(self, inputs: list[Tensor]) -> keras.KerasTensor:
        return keras.KerasTensor(inputs[0].shape, inputs[0].dtype)


class MaskKeepingTensor(keras.KerasTensor):
    """A symbolic tensor whose `+` keeps the mask, so that stock layers after it get one too."""

    def __add__(self, other: Any) -> keras.KerasTensor:
        return self._sum([self, other]) if self._matches(other) else super().__add__(other)

    def __radd__(self, other: Any) -> keras.KerasTensor:
        return self._sum([other, self]) if self._matches(other) else super().__radd__(other)

    def _matches(self, other: Any) -> bool:
        return isinstance(other, keras.KerasTensor) and len(other.shape) == len(self.shape)

    @staticmethod
    def _sum(terms: list[keras.KerasTensor]) -> keras.KerasTensor:
        dtype = keras.backend.result_type(*(term.dtype for term in terms))
        with keras.RematScope(None):
            return MaskKeepingAdd(dtype=dtype)(terms)


@keras.saving.register_keras_serializable(package="keras_pe")
class MaskKeepingAdd(keras.layers.Add):
    """`keras.layers.Add`, except that one masked term is enough to keep the mask."""

    def compute_mask(self, inputs: list[Tensor], mask: list[Tensor] | None = None) -> Tensor:
        return None if mask is None else both(*mask)

    def compute_output_spec(self, inputs: list[Tensor]) -> keras.KerasTensor:
        spec = super().compute_output_spec(inputs)
        return MaskKeepingTensor(spec.shape, spec.dtype)
