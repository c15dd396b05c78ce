"""The products that only generation uses give what the model's own forward pass gives."""

import gc

import keras
import numpy as np
import pytest

import keras_pe as pe
from keras_pe import backend
from keras_pe.generation import runner
from tests.generation.tools import check_scores, fed, varied
from tests.helpers import BACKEND, SIZE

PROMPTS = np.array([[3, 4, 5], [11, 9, 8]])
only_torch = pytest.mark.skipif(BACKEND != "torch", reason="only torch has a choice of libraries")


def check_against_the_forward_pass(model, prompts=PROMPTS):
    tokens, scores = model.generate(prompts, 4, end_token_id=None, return_scores=True)
    check_scores(model(fed(prompts, tokens)), tokens, scores)


@pytest.mark.parametrize(("tied", "rows", "layers"), [(True, 1, 2), (False, 1, 1), (True, 2, 2)])
def test_int8(tied, rows, layers, monkeypatch):
    model = varied(pe.models.CausalLM, tie_output=tied, num_layers=layers)
    calls, product = [], backend.int8_product
    monkeypatch.setattr(runner, "FEWEST_SPARED", 1)
    monkeypatch.setattr(backend, "int8_product", lambda *a: calls.append(1) or product(*a))
    model.quantize("int8")
    model(PROMPTS)
    assert not calls
    check_against_the_forward_pass(model, PROMPTS[:rows])
    assert calls


@pytest.mark.once
@pytest.mark.parametrize("bounds", [None, (-7, 7)])
def test_int8_with_other_rounding_of_the_inputs(bounds):
    quantizer = bounds and keras.quantizers.AbsMaxQuantizer(value_range=bounds)
    model = varied(pe.models.CausalLM)
    config = keras.quantizers.Int8QuantizationConfig(activation_quantizer=quantizer)
    model.quantize(config=config, filters="dense")
    check_against_the_forward_pass(model)


@only_torch
@pytest.mark.parametrize("limit", ["_ONEDNN_WORK", "_SPLIT_WEIGHTS"])
@pytest.mark.parametrize("tied", [True, False])
def test_large_products_on_torch(limit, tied, monkeypatch):
    monkeypatch.setattr(f"keras_pe.backend.torch_products.{limit}", 0)
    monkeypatch.setattr("torch.get_num_threads", lambda: 5)
    check_against_the_forward_pass(varied(pe.models.CausalLM, tie_output=tied))


@only_torch
@pytest.mark.parametrize("transposed", [True, False])
def test_packed_int8_is_exact_and_follows_its_weights(transposed, monkeypatch):
    monkeypatch.setattr("keras_pe.backend.torch_products._HAS_VNNI", False)
    rows, matrix = np.random.default_rng(0).integers(-127, 128, (2, 70, 300))
    rows[0], rows[1], matrix[0], matrix[1] = 127, -127, 127, -127  # These overflow 16 bits.
    codes = keras.Variable("zeros", (70, 300) if transposed else (300, 70), "int8", False)
    multiply = backend.compile_function(backend.int8_product, [])()
    for values in (matrix, matrix[::-1].copy()):
        codes.assign(values if transposed else values.T)
        product = multiply(keras.ops.array(rows, "int8"), codes.value, transposed)
        np.testing.assert_array_equal(product, rows @ values.T)


class KeepsItsScale(keras.layers.Dense):
    scale = None

    def call(self, x):
        if self.scale is None:
            self.scale = keras.ops.full((), 2.0)
        return super().call(x) * self.scale


@only_torch
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("position", ["sine", "rotary", "alibi", "relative"])
def test_training_after_generating_on_torch(own, position):
    head = KeepsItsScale(12) if own else None
    model = pe.models.CausalLM(**SIZE, position=position, head=head)
    if own:
        head.scale = None
    model.generate(PROMPTS, 3)
    model.compile("sgd")
    assert np.isfinite(model.train_on_batch(PROMPTS, PROMPTS))


@pytest.mark.once
def test_quantizing_leaves_the_garbage_collector_as_it_was():
    gc.unfreeze()
    callbacks = list(gc.callbacks)
    varied(pe.models.CausalLM).quantize("int8")
    assert (gc.get_freeze_count(), gc.callbacks) == (0, callbacks)
