"""Each reliance on Keras's insides, checked against what Keras's public API shows."""

import importlib
import inspect
import pickle
import re
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

from keras_pe.keras_compat import callers, layers, masks, quantization, training
from tests.helpers import BACKEND, array, close, normal

X = normal(6, 4)


@pytest.fixture(autouse=True, params=["newest", pytest.param("oldest", marks=pytest.mark.oldest)])
def each_version_of_keras():
    """The run of the `oldest` marker is the one with the oldest Keras."""


@pytest.mark.parametrize("module", ["callers", "layers", "masks", "quantization", "training"])
def test_every_function_is_tested_here(module):
    found = importlib.import_module(f"keras_pe.keras_compat.{module}")
    own = [n for n, x in vars(found).items() if getattr(x, "__module__", "") == found.__name__]
    files = Path(__file__), Path(__file__).parent / "export" / "test_layers_export.py"
    text = "".join(file.read_text("utf-8") for file in files)
    assert [n for n in own if n[0] != "_" and not re.search(rf"\b{module}\.{n}\b", text)] == []


def test_xla_is_allowed_where_keras_would_compile_with_it(monkeypatch):
    assert training.allows_xla()
    if BACKEND == "tensorflow":
        import tensorflow as tf

        metal = tf.config.PhysicalDevice("Metal", "GPU")
        monkeypatch.setattr("platform.system", lambda: "Darwin")
        monkeypatch.setattr("platform.processor", lambda: "arm")
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda *_: [metal])
        model = keras.Sequential([keras.layers.Dense(1)])
        with pytest.warns(UserWarning, match="jit_compile"):
            model.compile(jit_compile=True)
        assert not (model.jit_compile or training.allows_xla())


SEEN = []


@keras.saving.register_keras_serializable(package="tests")
class Spy(keras.layers.Dense):
    """Notes what the functions of `callers` say when Keras calls it."""

    def __call__(self, x):
        SEEN.append(("replaying", callers.is_replaying_graph()))
        return super().__call__(x)

    @classmethod
    def from_config(cls, config):
        SEEN.append(("copies", callers.copies_so_far()))
        return super().from_config(config)

    def save_own_variables(self, store):
        SEEN.append(("saving", callers.claim_model_being_saved()))
        super().save_own_variables(store)

    def load_own_variables(self, store):
        SEEN.append(("loading", callers.model_being_loaded()))
        super().load_own_variables(store)


def seen(kind):
    found = [value for name, value in SEEN if name == kind]
    SEEN.clear()
    return found


def graph(kind=keras.layers.Dense, model=keras.Model):
    x = keras.Input((4,))
    return model(x, kind(2, name="second")(kind(3, name="first")(x)))


@pytest.fixture
def spied():
    SEEN.clear()
    return graph(Spy)


def test_is_replaying_graph(spied):
    assert seen("replaying") == [False, False]
    for copy in (keras.models.clone_model, lambda m: keras.Model.from_config(m.get_config())):
        copy(spied)
        assert seen("replaying") == [True, True]


def test_copies_so_far_is_one_dict_for_each_copy_of_a_model(spied):
    dicts = []
    for _ in range(2):
        for copy in (keras.models.clone_model, lambda m: keras.Model.from_config(m.get_config())):
            copy(spied)
            first, second = seen("copies")
            assert first is second
            dicts.append(first)
    assert len(set(map(id, dicts))) == 4
    assert dicts[0][id(spied.layers[1])].name == "first"
    assert callers.copies_so_far() is not callers.copies_so_far()


def test_running_clone():
    class Watching(keras.Model):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            if found:
                found.append(callers.running_clone())

    found = []
    model = graph(model=Watching)
    found.append(None)
    clone = keras.models.clone_model(model)
    keras.models.clone_model(model, call_function=lambda layer, x: layer(x))
    _, plain, rewired = found
    assert isinstance(plain, callers.RunningClone) and plain.model is model
    assert plain.clone_layer(model.layers[1]) is clone.layers[1]
    assert (plain.rewires, rewired.rewires) == (False, True)


def test_the_model_being_saved_and_loaded(spied, tmp_path):
    outer = keras.Sequential([keras.Input((4,)), spied])
    for name, zipped in (("model.keras", True), ("folder", False)):
        outer.save(tmp_path / name, zipped=zipped)
        assert seen("saving") == [outer, None]
        loaded = keras.saving.load_model(tmp_path / name)
        assert seen("loading") == [loaded, loaded]
    data = pickle.dumps(outer)
    assert seen("saving") == [outer, None]
    loaded = pickle.loads(data)
    assert seen("loading") == [loaded, loaded]
    outer.save_weights(tmp_path / "model.weights.h5")
    assert seen("saving") == [None, None]
    for name in ("model.weights.h5", "model.keras"):
        outer.load_weights(tmp_path / name)
        assert seen("loading") == [None, None]


@keras.saving.register_keras_serializable(package="tests")
class Late(keras.Layer):
    """Quantizes the layer before it only when its own turn to be loaded has come."""

    def call(self, x):
        return x

    def load_own_variables(self, store):
        first = callers.model_being_loaded().first
        if not first.quantization_mode:
            first.quantize("int8")
        callers.retry_failed_layers()


@keras.saving.register_keras_serializable(package="tests")
class QuantizedLate(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.last = keras.layers.Dense(2), Late()

    def call(self, x):
        return self.last(self.first(x))


def test_retry_failed_layers():
    model = QuantizedLate()
    model(X)
    model.quantize("int8")
    close(pickle.loads(pickle.dumps(model))(X), model(X), 0)


class Parent(layers.AfterBuild, keras.Layer):
    def __init__(self, size=2, **kwargs):
        super().__init__(**kwargs)
        self.child, self.events = keras.layers.Dense(size), []

    def build(self, shape):
        self.child.build(shape)
        self.gain = self.add_weight(shape=(), name="gain")
        self.count = self.add_weight(shape=(), name="count", trainable=False)

    def call(self, x):
        return self.child(x) * self.gain

    def _after_build(self):
        self.events.append("after")

    @layers.keeps_automatic_config
    def get_config(self):
        return super().get_config()


def test_after_build_runs_once_after_a_subclasss_build():
    class Child(Parent):
        def build(self, shape):
            super().build(shape)
            self.events.append("built")

    for start in (lambda layer: layer(X), lambda layer: layer.build(X.shape)):
        start(layer := Child())
        assert layer.events == ["built", "after"]


def test_keeps_automatic_config():
    assert Parent(size=5).get_config()["size"] == 5


def test_a_weight_group_is_loaded_after_the_sub_layers(tmp_path):
    def load(store):
        loaded.append((store["extra"][()], ops.convert_to_numpy(layer.child.bias)))

    layer, loaded = Parent(), []
    layer._unmerged = layers.WeightGroup(lambda store: store.__setitem__("extra", np.ones(1)), load)
    model = keras.Sequential([keras.Input((4,)), layer])
    model.save_weights(tmp_path / "model.weights.h5")
    layer.child.bias.assign([7.0, 7.0])
    model.load_weights(tmp_path / "model.weights.h5")
    [(extra, bias)] = loaded
    close(extra, [1])
    close(bias, [0, 0])


def test_a_layers_own_parts_and_flags():
    layer = Parent()
    y = layer(keras.Input((4,)))
    assert layers.sublayers(layer) == [layer.child]
    layer.gain.trainable = False
    assert [weight.name for weight in layers.own_weights(layer)] == ["gain"]
    layers.set_own_trainable(layer, False)
    assert not layer.trainable and layer.child.trainable and layer.child.kernel.trainable
    layers.set_own_policy(layer, keras.DTypePolicy("mixed_float16"))
    assert (layer.compute_dtype, y.dtype) == ("float16", "float16")
    assert layer.child.compute_dtype == "float32"


def test_replace_sublayers():
    layer, new = Parent(), keras.layers.Dense(3)
    layers.replace_sublayers(layer, child=new)
    assert tuple(layer(X).shape) == (6, 3)
    assert layers.sublayers(layer) == [new] and len(layer.weights) == 4


def test_remat_mode():
    with keras.RematScope("activations"):
        layer = Parent()
    assert layers.remat_mode(layer) == "activations"
    layers.turn_off_remat(layer)
    assert layers.remat_mode(layer) is None
    assert layers.remat_mode(Parent()) is None


def test_without_autocast():
    class Reader(Parent):
        def call(self, x):
            with layers.without_autocast():
                inside = self.gain * 1
            return inside, self.gain * 1

    found = Reader(dtype="mixed_float16")(X)
    assert [keras.backend.standardize_dtype(x.dtype) for x in found] == ["float32", "float16"]


def test_run_graph():
    x = keras.Input((4,))
    model = keras.Model(x, keras.layers.Dropout(0.999, seed=0)(x))
    close(layers.run_graph(model, ops.array(X), lambda layer, x, **_: layer(x)), X)
    close(
        layers.run_graph(model, ops.array(X), lambda layer, x, **_: layer(x, training=True)), 0 * X
    )


def test_masks_on_tensors():
    x = keras.layers.Embedding(3, 2, mask_zero=True)(np.array([[1, 0]]))
    close(masks.get_mask(x), [[True, False]])
    pool, other = keras.layers.GlobalAveragePooling1D(), ops.array([[False, True]])
    close(pool(masks.with_mask(x, other)), x[:, 1])
    close(pool(masks.with_mask(x, None)), ops.mean(x, 1))
    close(pool(x), x[:, 0])
    assert masks.set_mask(x, other) is x
    close(pool(x), x[:, 1])
    close(pool(masks.clear_mask(x)), ops.mean(x, 1))


def test_origin_and_is_in_graph():
    first, second, layer = keras.Input((4,)), keras.Input((4,)), keras.layers.Dense(2)
    layer(X)
    assert not masks.is_in_graph(layer)
    layer(first)
    operation, [operand] = masks.origin(layer(second))
    assert operation is layer and operand is second and masks.is_in_graph(layer)
    assert type(masks.origin(first * 2)[0]).__name__ == "Multiply"
    assert masks.origin(keras.KerasTensor((1,))) == (None, [])


class Calibrated(keras.Layer):
    """A block that notes whether Keras is watching its projection."""

    def __init__(self):
        super().__init__()
        self.dense, self.watched = keras.layers.Dense(8), set()
        self.dense.build((None, None, 8))

    def call(self, x):
        self.watched.add(quantization.is_being_calibrated(self.dense))
        return self.dense(x)


@pytest.mark.parametrize("mode", quantization.CALIBRATED_MODES)
def test_calibrated_quantization(mode):
    table, block, x = keras.layers.Embedding(5, 8), Calibrated(), normal(1, 3, 8)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), table, block])
    assert block.watched == {False}
    config = getattr(keras.quantizers, f"{mode.upper()}Config")(
        [np.array([[1, 2, 3, 4]])] * 2,
        lambda text: text,
        num_samples=2,
        sequence_length=4,
        group_size=4,
        quantization_layer_structure={"pre_block_layers": [table], "sequential_blocks": [block]},
    )
    model.quantize(mode, config=config)
    assert True in block.watched
    fresh, store = Calibrated().dense, {}
    quantization.make_calibrated_weights(fresh, block.dense.dtype_policy)
    quantization.prepare_saving(block.dense)
    block.dense.save_own_variables(store)
    fresh.load_own_variables(store)
    close(fresh(x), block.dense(x), 0)


def test_compiled_metrics():
    model, first, second = graph(), keras.metrics.MeanSquaredError(), keras.metrics.Hinge()
    model.compile("sgd", "mse")
    assert training.compiled_metrics(model, X[:, :2], X[:, :2]) == []
    model.compile("sgd", "mse", metrics=[first], weighted_metrics=[second])
    assert training.compiled_metrics(model, X[:, :2], X[:, :2]) == [(first, False), (second, True)]


def test_for_any_backend():
    model = graph()
    model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.5)), "mse")
    config = training.for_any_backend(model.get_compile_config())
    assert "torch" not in str(config)
    optimizer = keras.saving.deserialize_keras_object(config)["optimizer"].inner_optimizer
    assert type(optimizer) is type(model.optimizer.inner_optimizer)


def test_wrapped_function():
    function, settings = training.wrapped_function(keras.losses.BinaryCrossentropy(True))
    assert function is keras.losses.binary_crossentropy and settings["from_logits"] is True
    function, settings = training.wrapped_function(keras.metrics.BinaryAccuracy(threshold=0.3))
    assert function is keras.metrics.binary_accuracy and settings == {"threshold": 0.3}
    assert training.wrapped_function(keras.metrics.AUC()) == (None, {})


@pytest.mark.parametrize("steps", [1, 2])
def test_the_batches_of_each_execution(steps):
    if steps > 1 and BACKEND == "torch" and keras.version().startswith("3.15."):
        pytest.skip("This Keras runs one step at a time on torch.")
    model, rows = graph(), []
    model.compile("sgd", "mse", steps_per_execution=steps)
    model.make_test_function()
    function = model.test_function

    def watching(*arguments):
        *state, source = arguments
        is_list = isinstance(source, list | tuple)
        batches = source if is_list else training.next_batches(model, source)
        found = [ops.convert_to_numpy(batch[0]) for batch in training.unpack_batches(batches)]
        rows.append(np.concatenate([x.reshape(-1, 4) for x in found]))
        return function(*state, batches if is_list else iter(batches))

    model.test_function = watching
    loss = model.evaluate(X, X[:, :2], batch_size=2, verbose=0)
    assert list(map(len, rows)) == ([2, 2, 2] if steps == 1 else [4, 2])
    close(np.concatenate(rows), X)
    close(loss, np.square(array(model(X)) - X[:, :2]).mean())


@pytest.mark.skipif(BACKEND != "jax", reason="Only JAX's trainer empties the variables.")
@pytest.mark.parametrize("kind", ["train", "test", "predict"])
def test_return_jax_state(kind):
    def failing(state, batches):
        training.return_jax_state(model, state)
        raise KeyError

    model = graph()
    model.compile("adam", "mse")
    expected = model(X)
    setattr(model, f"{kind}_function", failing)
    method = {"train": model.fit, "test": model.evaluate, "predict": model.predict}[kind]
    with pytest.raises(KeyError):
        method(X, *[X[:, :2]] * ("y" in inspect.signature(method).parameters), verbose=0)
    close(model(X), expected, 0)
    assert all(variable.value is not None for variable in model.optimizer.variables)
