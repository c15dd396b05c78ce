"""Eager and compiled execution: what can be read, on which device, and how to compile."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe.backend.operations import with_slice
from keras_pe.backend.overrides import overridable
from keras_pe.backend.tensors import Tensor


def concrete_value(x: Any) -> np.ndarray | None:
    """The value of `x`, or None while a graph is being traced."""
    if isinstance(x, int | float | np.ndarray | np.generic):
        return np.asarray(x)
    return None if isinstance(x, keras.KerasTensor) or is_traced(x) else to_numpy(x)


@overridable
def is_traced(x: Tensor) -> bool:
    """Whether `x` stands for a value that does not exist yet."""
    return False


@overridable
def to_numpy(x: Tensor) -> np.ndarray:
    return ops.convert_to_numpy(x)


@overridable
def local_parts(x: Any) -> list[Tensor]:
    """The parts of a distributed batch that this process holds."""
    return [x]


@overridable
def is_ragged(x: Any) -> bool:
    return not isinstance(x, np.ndarray) and bool(
        getattr(x, "ragged", False) or getattr(x, "ragged_rank", None)
    )


@overridable
def on_cpu(x: Tensor) -> bool:
    """Only torch looks at `x`. The other backends use an accelerator if they have one."""
    return True


@overridable
def is_off_device(x: Any) -> bool:
    """Whether `x` is a CPU tensor that has to be moved by hand to the accelerator in use."""
    return False


@overridable
def has_autocast() -> bool:
    """Whether the backend, unknown to Keras, lowers the precision of products on a CPU."""
    return False


@overridable
def is_inferring_shapes() -> bool:
    """Whether Keras is running `call` with made-up sizes for the unknown ones, as on torch."""
    return False


@overridable
def compile_function(
    function: Callable[..., Any], variables: Sequence[Any], xla: bool = True, in_parts: bool = False
) -> Callable[[], Callable[..., Any]]:
    """Compiles an inference function. Each call of the result gives it with the present weights.

    Only TensorFlow can do without `xla`. With `in_parts`, each `shared_part` is compiled on its
    own, and the caches in the last argument are spent.
    """
    return lambda: function


@overridable
def inference_mode() -> AbstractContextManager[Any]:
    """Makes small eager operations quicker. What they make can never be differentiated through."""
    return nullcontext()


@overridable
def shared_part(function: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a function of tensors as one of the parts of a function compiled `in_parts`."""
    return function


@overridable
def repeated(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For repeating `state = step(state)` with fixed shapes. Each call spends the state."""
    return step


@overridable
def once_per_call(read: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an eager `compile_function` remember what `read` makes of a layer's weights."""
    return read


@overridable
def once_per_step(make: Callable[..., Any]) -> Callable[..., Any]:
    """Lets an eager `compile_function` reuse the latest result of `make` for each owner."""
    return make


@overridable
def gains_from_threads() -> bool:
    """Whether two compiled calls at a time finish sooner, as they do on a CPU."""
    return on_cpu(None) and keras.distribution.distribution() is None


@overridable
def while_loop(condition: Callable[[Any], Tensor], body: Callable[[Any], Any], state: Any) -> Any:
    """Repeats `state = body(state)`. See `update_slots` for why the caches lose axes meanwhile."""
    axes = [_unit_axes(x) for x in keras.tree.flatten(state)]

    def reshaped(change: Callable[..., Tensor], state: Any) -> Any:
        pairs = zip(keras.tree.flatten(state), axes, strict=True)
        return keras.tree.pack_sequence_as(state, [change(x, a) if a else x for x, a in pairs])

    (state,) = ops.while_loop(
        lambda state: condition(reshaped(ops.expand_dims, state)),
        lambda state: (reshaped(ops.squeeze, body(reshaped(ops.expand_dims, state))),),
        (reshaped(ops.squeeze, state),),
    )
    return reshaped(ops.expand_dims, state)


def _unit_axes(x: Tensor) -> list[int]:
    """The batch and head axes of size one, if `x` is a cache."""
    return [axis for axis in (0, 1) if len(x.shape) == 4 and x.shape[axis] == 1]


@overridable
def update_slots(cache: Tensor, start: int | Tensor, update: Tensor) -> Tensor:
    """Writes `update` into `(batch, heads, slots, head_dim)` in place, so the old cache is spent.

    Axes of size one are dropped for the write, or XLA would copy the whole cache.
    """
    if None in tuple(cache.shape):
        return with_slice(cache, start, update, 2)
    axes = _unit_axes(cache)
    starts = [np.int32(0)] * (2 - len(axes)) + [start, np.int32(0)]
    if not axes:
        return ops.slice_update(cache, starts, update)
    written = ops.slice_update(ops.squeeze(cache, axes), starts, ops.squeeze(update, axes))
    return ops.expand_dims(written, axes)
