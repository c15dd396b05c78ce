"""What every layer must do, whatever it computes."""

import inspect
import json

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.contract.table import ABSTRACT, BY_NAME, CASES, SCORES
from tests.helpers import BACKEND, TOLERANCE, array, close, normal, randomize, run

LAYERS = {
    case.kind.__name__: (case.new, case.x if type(case.x) is tuple else (case.x,))
    for case in CASES
    if not issubclass(case.kind, keras.Model)
}
each_layer = pytest.mark.parametrize("new, xs", LAYERS.values(), ids=LAYERS)


def test_every_public_class_is_in_the_table():
    public = {
        name
        for module in (pe.layers, pe.models)
        for name in module.__all__
        if inspect.isclass(kind := getattr(module, name)) and issubclass(kind, keras.Layer)
    }
    assert public - ABSTRACT - set(BY_NAME) == set(), "Add a line to tests/contract/table.py."


@each_layer
def test_config_round_trip(new, xs):
    layer = new()
    layer(*xs)
    randomize(layer)
    twin = type(layer).from_config(json.loads(json.dumps(layer.get_config())))
    twin(*xs)
    twin.set_weights(layer.get_weights())
    close(twin(*xs), layer(*xs), 0)


@each_layer
def test_symbolic_compiled_trained_and_saved(new, xs, tmp_path):
    layer, xs = new(), list(xs)
    shapes = [(2, None, None) if x is SCORES else (None, *x.shape[2:]) for x in xs]
    inputs = [keras.Input(shape, dtype=x.dtype) for shape, x in zip(shapes, xs, strict=True)]
    model = randomize(keras.Model(inputs, keras.layers.Rescaling(1.0)(layer(*inputs))))
    expected = array(layer(*xs))
    assert all(a in (None, b) for a, b in zip(model.output_shape, expected.shape, strict=True))
    # torch takes seconds to trace Keras's own graph code, so there one class stands for all.
    whole = BACKEND != "torch" or type(layer) is pe.layers.TransformerEncoder
    close(run((lambda *tensors: model(list(tensors))) if whole else layer, *xs), expected)
    if layer.weights:
        before = layer.get_weights()
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=BACKEND != "torch")
        model.fit(xs, expected + normal(*expected.shape), verbose=0)
        assert not np.allclose(before[0], layer.get_weights()[0])
    model.save(tmp_path / "model.keras")
    close(keras.saving.load_model(tmp_path / "model.keras")(xs), model(xs), 0)


@each_layer
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(new, xs, policy):
    full, half = new(), new(dtype=policy)
    for layer in (full, half):
        layer(*xs)
        randomize(layer)
    output, symbolic = half(*xs), half(*(keras.Input(x.shape[1:], dtype=x.dtype) for x in xs))
    assert keras.backend.standardize_dtype(output.dtype) == policy.removeprefix("mixed_")
    assert symbolic.dtype == policy.removeprefix("mixed_")
    assert all(weight.dtype == "float32" for weight in half.weights)
    close(output, full(*xs), TOLERANCE[policy])
