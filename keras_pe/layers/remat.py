"""`keras.RematScope` for layers with dropout, masks and arguments that are not tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_pe import backend
from keras_pe.backend import Mixin, Tensor
from keras_pe.keras_compat.layers import remat_mode, without_autocast
from keras_pe.keras_compat.masks import get_mask, set_mask, with_mask
from keras_pe.layers.sublayers import is_seed


class Rematerialized(Mixin):
    """A mixin for layers. Keras's own wrapper traces flags, and draws dropout masks twice."""

    def rematerialized_call(self: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        is_chosen = super().rematerialized_call(call, *args, **kwargs) is not call
        if not is_chosen or remat_mode(self) == "activations":
            return call
        return partial(_recomputed, self, call)


def _recomputed(layer: keras.Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`call(*args, **kwargs)` as a pure function of its float tensors and the layer's variables."""
    variables, given = layer.variables, keras.tree.flatten((args, kwargs))
    # torch changes seeds in place, and the second run must see those of the first.
    with without_autocast():
        values = given + [
            ops.copy(v) if is_seed(v) else ops.convert_to_tensor(v) for v in variables
        ]
    floats = [i for i, x in enumerate(values) if ops.is_tensor(x) and backend.is_float(x)]

    def pure(*tensors: Tensor) -> tuple[Any, Any]:
        current = list(values)
        for i, tensor in zip(floats, tensors, strict=True):
            mask = get_mask(values[i])
            current[i] = tensor if mask is None else with_mask(tensor, mask)
        new_args, new_kwargs = keras.tree.pack_sequence_as((args, kwargs), current[: len(given)])
        mapping = list(zip(variables, current[len(given) :], strict=True))
        # The second run is outside the scopes of the first, so both get the same ones here.
        with without_autocast(), keras.StatelessScope(mapping, collect_losses=True) as scope:
            before = [scope.get_current_value(variable) for variable in variables]
            outputs = call(*new_args, **new_kwargs)
        after = [scope.get_current_value(variable) for variable in variables]
        updates = {i: x for i, x in enumerate(after) if x is not before[i]}
        return (outputs, scope.losses), (
            updates,
            [get_mask(y) for y in keras.tree.flatten(outputs)],
        )

    (outputs, losses), (updates, masks) = backend.checkpoint(pure, *(values[i] for i in floats))
    for output, mask in zip(keras.tree.flatten(outputs), masks, strict=True):
        set_mask(output, mask)
    for index, value in updates.items():
        variables[index].assign(value)
    for loss in losses:
        layer.add_loss(loss)
    return outputs
