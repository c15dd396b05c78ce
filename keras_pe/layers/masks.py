"""Reading, attaching and checking masks, through Keras's public API."""

from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.base import register
from keras_pe.layers.ranges import Guard


class _MaskReader(keras.layers.Layer):
    def __init__(self) -> None:
        super().__init__(autocast=False, name="mask_reader")
        self.build(None)

    def call(self, inputs: Tensor, mask: Tensor | None = None) -> list[Tensor]:
        return [] if mask is None else [mask]

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> None:
        return None


class _MaskWriter(_MaskReader):
    def call(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return backend.alias(inputs)  # A new tensor, without the old mask.

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        return mask


_READER, _WRITER = _MaskReader(), _MaskWriter()


def read_mask(x: Tensor) -> Tensor | None:
    """The Keras mask that the tensor `x` carries."""
    return first_given(*_READER(x))


def padding_of(x: Tensor, *arguments: Tensor | None) -> Tensor | None:
    """The first mask among a call's `arguments`, else the one that `x` carries.

    Keras fills in no mask argument where a subclass overrides `call` without declaring one.
    """
    given = first_given(*arguments)
    return read_mask(x) if given is None else given


def with_mask(x: Tensor, mask: Tensor) -> Tensor:
    """The tensor `x`, carrying `mask`."""
    return _WRITER(x, mask=mask)


def first_given(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def both(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    """The intersection of two masks, where None hides nothing."""
    return first_given(first, second) if first is None or second is None else first & second


def boolean_mask(name: str, mask: Tensor, guard: Guard) -> Tensor:
    """`mask` as booleans. An additive mask would come out inverted, so it is refused."""
    mask = ops.convert_to_tensor(mask)
    if backend.dtype_of(mask) == "bool":
        return mask
    guard.require(
        ops.equal(mask, 0) | ops.greater_equal(mask, 1),
        lambda: (
            f"`{name}` must hold 1 or True to attend, and 0 or False to hide: 1 means attend. "
            f"Received values from {float(ops.min(mask)):g} to {float(ops.max(mask)):g}. Turn an "
            "additive mask into `mask == 0`, or pass it as `attention_bias`."
        ),
    )
    return ops.not_equal(mask, 0)


class MaskKeepingTensor(keras.KerasTensor):
    """A symbolic tensor whose `+` keeps the mask, which a bare `+` drops."""

    def __add__(self, other: Any) -> keras.KerasTensor:
        return self._sum([self, other]) if self._matches(other) else super().__add__(other)

    def __radd__(self, other: Any) -> keras.KerasTensor:
        return self._sum([other, self]) if self._matches(other) else super().__radd__(other)

    def _matches(self, other: Any) -> bool:
        return isinstance(other, keras.KerasTensor) and len(other.shape) == len(self.shape)

    @staticmethod
    def _sum(terms: list[keras.KerasTensor]) -> keras.KerasTensor:
        dtype = keras.backend.result_type(*(term.dtype for term in terms))
        return MaskKeepingAdd(dtype=dtype)(terms)


@register
class MaskKeepingAdd(keras.layers.Add):
    """`keras.layers.Add`, except that one masked term is enough to keep the mask."""

    def compute_mask(self, inputs: list[Tensor], mask: list[Tensor] | None = None) -> Tensor:
        return None if mask is None else both(*mask)

    def compute_output_spec(self, inputs: list[Tensor]) -> keras.KerasTensor:
        spec = super().compute_output_spec(inputs)
        return MaskKeepingTensor(spec.shape, spec.dtype)
