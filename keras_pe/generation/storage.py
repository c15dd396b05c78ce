"""How the loop keeps one attention layer's keys and values between steps.

A compiled loop has room for every step from the start. An eager loop grows its room as it goes.
"""

from keras import ops

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.attention.cache import Pair


def with_room(pair: Pair, kept: int | Tensor, room: int | Tensor) -> Pair:
    """The first `kept` slots of a `(batch, heads, slots, head_dim)` pair, to gain `room` more."""
    if not backend.COMPILES:
        return pair
    batch, heads, _, head_dim = ops.shape(pair[0])
    zeros = ops.zeros((batch, heads, room, head_dim), pair[0].dtype)
    keys, values = (_squeezed(ops.concatenate([x[:, :, :kept], zeros], 2)) for x in pair)
    return keys, values


def join(first: int | Tensor, pair: Pair, new: Pair) -> tuple[Pair, Pair]:
    """Writes `new` from slot `first`, using up `pair`. Returns what to keep, and what to read."""
    if not backend.COMPILES:
        keys, values = (backend.overwrite(x, first, y, 2) for x, y in zip(pair, new, strict=True))
        used = first + new[0].shape[2]
        return (keys, values), (keys.narrow(2, 0, used), values.narrow(2, 0, used))
    axes = _single_axes(new[0])
    keys, values = (
        backend.overwrite(x, first, _squeezed(y), 2 - len(axes))
        for x, y in zip(pair, new, strict=True)
    )
    return (keys, values), (ops.expand_dims(keys, axes), ops.expand_dims(values, axes))


def _single_axes(x: Tensor) -> list[int]:
    """The batch and head axes of size one. To drop them, XLA would copy the cache on each step."""
    return [axis for axis in (0, 1) if x.shape[axis] == 1]


def _squeezed(x: Tensor) -> Tensor:
    return ops.squeeze(x, axes) if (axes := _single_axes(x)) else x
