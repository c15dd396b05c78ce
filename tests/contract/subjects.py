"""A model for each class of the table, in each state that the class can be in."""

from contextlib import nullcontext

import keras
import numpy as np

import keras_pe as pe
from keras_pe.layers.sublayers import layers_in
from tests.contract.table import X
from tests.helpers import normal, randomize

STATES = ["frozen", "partly frozen", "lora", "int8", "int8 and lora", "shared", "mixed"]
_SETTINGS = {"frozen": {"trainable": False}, "mixed": {"dtype": "mixed_bfloat16"}}


def is_model(case):
    return issubclass(case.kind, keras.Model)


def is_scheme(case):
    return issubclass(case.kind, pe.layers.PositionScheme)


def applies(state, case, instance):
    """Whether `instance`, a built layer of the case's class, can be in `state`."""
    parts = layers_in(instance.position if case.in_block else instance)
    if "lora" in state:
        return any(hasattr(part, "lora_targets") for part in parts)
    if state == "int8":
        kinds = keras.layers.Dense, keras.layers.EinsumDense, keras.layers.Embedding
        return any(isinstance(part, kinds) for part in parts)
    if state == "shared":
        return is_scheme(case) or "position" in case.options
    if state == "partly frozen":
        return len(parts[0].weights) > 1
    return state == "mixed" or bool(parts[0].weights)


def inputs_of(case, state):
    if state == "shared" and is_scheme(case):
        return X
    return list(case.x) if isinstance(case.x, tuple) else case.x


def symbolic(x):
    def like(path, array):
        name = path[0] if isinstance(x, dict) else None
        return keras.Input(array.shape[1:], dtype=array.dtype, name=name)

    return keras.tree.pack_sequence_as(x, [like(*item) for item in keras.tree.flatten_with_path(x)])


def make(case, state, by_constructor=False, remat=False):
    """A model in `state`. A layer stands between two `Dense`, so gradients pass through it."""
    settings = _SETTINGS.get(state, {}) if by_constructor else {}
    with keras.RematScope("full") if remat else nullcontext():
        subjects = _sharing(case) if state == "shared" else [case.new(**settings)]
    model = subjects[0] if is_model(case) else _around(subjects, inputs_of(case, state))
    randomize(model)
    [subject, *_] = subjects
    if "int8" in state:
        model.quantize("int8")
    if "lora" in state:
        pe.layers.enable_lora(
            model, rank=2, lora_alpha=3, targets=("query", "value", "feedforward")
        )
        for index, weight in enumerate(model.trainable_weights):
            weight.assign(0.3 * normal(*weight.shape, seed=index))
    if state == "partly frozen":
        holders = [part for part in layers_in(subject)[1:] if part.weights]
        (holders[-1] if holders else subject.weights[0]).trainable = False
        if len(subject.weights) > 2:
            subject.weights[1].trainable = False
    if state == "frozen" and not by_constructor:
        subject.trainable = False
    if state == "mixed" and not by_constructor:
        subject.dtype_policy = "mixed_bfloat16"
    return model


def _sharing(case):
    """Layers that hold one scheme between them, or a model whose stacks do."""
    if is_scheme(case):
        scheme = case.kind(**case.options)
        if scheme.acts_on_embeddings:
            return [pe.layers.AddPositions(scheme), scheme, pe.layers.AddPositions(scheme)]
        return [pe.layers.TransformerDecoder(4, 2, position=scheme) for _ in range(2)]
    is_absolute = case.options["position"] in ("sine", "learned")
    scheme = pe.layers.PositionEmbedding(9) if is_absolute else pe.layers.RelativePositionBias()
    options = {**case.options, "position": scheme}
    return [case.kind(**options) for _ in range(1 if is_model(case) else 2)]


def _around(subjects, x):
    inputs = symbolic(x)
    y, *others = keras.tree.flatten(inputs)
    if "float" in y.dtype:
        y = keras.layers.Dense(y.shape[-1])(y)
    for subject in subjects:
        is_term = len(subjects) > 1 and isinstance(subject, pe.layers.PositionScheme)
        y = y + subject(y) if is_term else subject(y, *others)
    return keras.Model(inputs, keras.layers.Dense(3)(y))


def targets(model):
    """Labels for the default loss of a reference model, and numbers for any other model."""
    shape = (2, *(size or 6 for size in model.output.shape[1:]))
    return np.random.default_rng(0).integers(1, 3, shape[:-1]).astype("int32")
