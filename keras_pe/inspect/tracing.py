"""`keras_pe.trace`."""

from typing import Any

import keras
import numpy as np

from keras_pe import arguments
from keras_pe.inspect.problems import first_nan, lost_mask
from keras_pe.inspect.recorder import Recorder
from keras_pe.inspect.steps import Trace
from keras_pe.layers.sublayers import layers_in


def trace(model: keras.layers.Layer, inputs: Any, **call_arguments: Any) -> Trace:
    """Records every step of `model(inputs)`, and points out a NaN or a lost padding mask.

    The pass is eager. Weights, seeds and moving averages stay as they are. A model that is not
    yet built is built first.

    Args:
        model: A functional, sequential or subclassed model, or a single layer.
        inputs: What the model takes. Keep it small: every value is copied.
        **call_arguments: Further arguments of the call, such as `training=True`.

    Example:

    >>> model = pe.models.CausalLM(14, 1, num_heads=2, hidden_dim=4, intermediate_dim=16)
    >>> steps = pe.trace(model, np.array([[1, 5, 6]]))
    >>> steps["decoder_0/self_attention/weights"].shape
    (1, 2, 3, 3)
    """
    if not isinstance(model, keras.layers.Layer):
        arguments.refuse("model", model, "a Keras model or layer")
    inputs = _as_arrays(inputs)
    if not all(layer.built for layer in layers_in(model)):
        model(inputs, **{k: v for k, v in call_arguments.items() if k != "training"})

    def run(recorder: Recorder) -> None:
        recorder.run(model, inputs, call_arguments)

    recorded = Recorder()
    try:
        run(recorded)
    except Exception as error:
        if recorded.steps:
            error.add_note(f"The last step traced was {recorded.steps[-1]}.")
        raise
    return Trace(recorded.steps, [*first_nan(recorded.steps), *lost_mask(recorded, run)])


def _as_arrays(inputs: Any) -> Any:
    """Nested lists of numbers as arrays, where Keras would see many scalar inputs."""
    if isinstance(inputs, dict):
        return {name: _as_arrays(value) for name, value in inputs.items()}
    numbers = all(isinstance(x, int | float) for x in keras.tree.flatten(inputs))
    return np.array(inputs) if isinstance(inputs, list) and numbers else inputs
