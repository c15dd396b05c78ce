"""State that the contract in tests/contract does not reach: tied heads, LoRA, clones and GPTQ."""

import copy

import keras
import numpy as np
import pytest

import keras_pe as pe
from tests.helpers import SIZE, array, close, differ, normal, once, randomize

IDS = np.array([[1, 8, 3, 5, 2], [1, 9, 4, 2, 0]], "int32")
LABELS = np.roll(IDS, -1, 1)
PAIR = {"encoder_token_ids": IDS, "decoder_token_ids": IDS}


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.saving.load_model(folder / "model.keras")


def cloned(model, folder=None):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


def with_adapters(model, **options):
    pe.layers.enable_lora(model, 2, **options)
    for index, weight in enumerate(model.trainable_weights):
        weight.assign(0.3 * normal(*weight.shape, seed=index))
    return model


def flags(model):
    return [weight.trainable for weight in model.weights]


@pytest.mark.parametrize("route", [reloaded, cloned])
@pytest.mark.parametrize(
    "state", ["tied", "frozen", *map(once, ["untied", "int8", "both tables alone"])]
)
def test_the_token_table_as_the_head_of_a_functional_model(route, state, tmp_path):
    ids = keras.Input((5,), dtype="int32")
    e = pe.layers.TokenAndPositionEmbedding(12, 5, 8, state != "untied", mask_zero=True)
    x = pe.layers.TransformerDecoder(16, 2)(e(ids))
    if state == "both tables alone":
        x = x + e.position_embedding(e.token_embedding(ids))
    model = randomize(keras.Model(ids, e.token_embedding(x, reverse=True)))
    if state == "int8":
        model.quantize("int8")
    if state == "frozen":
        e.token_embedding.trainable = False
    twin = route(model, tmp_path)
    assert flags(twin) == flags(model)
    assert not {id(w) for w in twin.weights} & {id(w) for w in model.weights}
    close(twin(IDS), model(IDS), 0)


@pytest.mark.parametrize("route", [reloaded, cloned, lambda model, _: copy.deepcopy(model)])
def test_a_frozen_block_stays_frozen_and_can_be_thawed(route, tmp_path):
    model = pe.models.CausalLM(**SIZE | {"num_layers": 2})
    model.get_layer("decoder_0").trainable = False
    twin = route(model, tmp_path)
    assert flags(twin) == flags(model) and not all(flags(twin))
    twin.get_layer("decoder_0").trainable = True
    assert all(flags(twin))


def test_freezing_a_models_stack_survives_saving(tmp_path):
    model = pe.models.Seq2SeqTransformer(**SIZE, position="relative")
    model.encoder.trainable = False
    expected = [not weight.path.startswith("encoder") for weight in model.weights]
    assert flags(model) == flags(reloaded(model, tmp_path)) == flags(cloned(model)) == expected


def test_a_frozen_block_does_not_freeze_a_scheme_that_it_shares(tmp_path):
    scheme, x = pe.layers.RelativePositionBias(), keras.Input((5, 8))
    y = pe.layers.TransformerEncoder(16, 2, position=scheme)(x)
    model = keras.Model(x, pe.layers.TransformerEncoder(16, 2, position=scheme)(y))
    model.layers[2].trainable = False
    scheme.trainable = True
    assert flags(reloaded(model, tmp_path)) == flags(cloned(model)) == flags(model)


@pytest.mark.parametrize("kind", [pe.models.CausalLM, pe.models.Seq2SeqTransformer])
@pytest.mark.once
def test_a_clone_generates_with_its_own_weights(kind):
    model = randomize(kind(**SIZE, position="relative"))
    clone, other = keras.models.clone_model(model), randomize(kind(**SIZE, position="relative"), 1)
    clone.set_weights(other.get_weights())
    options = {"end_token_id": None, "return_scores": True}
    found, expected = (m.generate([[1, 8]], 3, **options) for m in (clone, other))
    close(found[0], expected[0])
    close(found[1], expected[1])


@keras.saving.register_keras_serializable(package="tests")
class Scaled(pe.models.CausalLM):
    def __init__(self, factor=2.0, **kwargs):
        super().__init__(**kwargs)
        self.factor, self.gain = factor, self.add_weight(shape=(), name="gain")
        self.last = keras.layers.Dense(12)
        self.last.build((None, None, 12))

    def call(self, inputs, training=None):
        return self.factor * self.last(super().call(inputs, training)) * self.gain

    def get_config(self):
        return {**super().get_config(), "factor": self.factor}


@pytest.mark.parametrize("route", [reloaded, cloned])
def test_a_subclass_of_a_model_is_copied_as_itself(route, tmp_path):
    model = randomize(Scaled(**SIZE, factor=3.0))
    twin = route(model, tmp_path)
    assert type(twin) is Scaled
    assert not {id(w) for w in twin.weights} & {id(w) for w in model.weights}
    close(twin(IDS), model(IDS))


@pytest.mark.once
def test_a_clone_with_replaced_parts_saves(tmp_path):
    front = keras.Sequential([keras.Input((5, 3)), keras.layers.Dense(8)])
    stack = pe.layers.TransformerStack(1, 16, 2, position="relative")
    parts = {"embedding": front, "encoder": stack, "head": keras.layers.Dense(2)}
    model, x = randomize(pe.models.SequenceClassifier(**SIZE, **parts)), normal(2, 5, 3)
    close(reloaded(cloned(model), tmp_path)(x), model(x))


@pytest.mark.once
def test_a_clone_is_saved_and_cloned_again(tmp_path):
    model = with_adapters(randomize(pe.models.Seq2SeqTransformer(**SIZE, position="learned")))
    twin = reloaded(cloned(cloned(model)), tmp_path)
    assert flags(twin) == flags(model)
    close(twin(PAIR), model(PAIR))


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.once
def test_merging_lora_keeps_the_outputs_and_trains_everything(quantized, tmp_path):
    model = randomize(pe.models.CausalLM(**SIZE))
    if quantized:
        model.quantize("int8")
    before, plain = array(model(IDS)), flags(model)
    with_adapters(model, lora_alpha=5, targets=("query", "key", "value", "output"))
    expected = model.predict(IDS, verbose=0)
    differ(expected, before)
    pe.layers.merge_lora(model)
    twin = reloaded(model, tmp_path)
    assert flags(model) == flags(twin) == plain
    close(model.predict(IDS, verbose=0), expected, 0.1 if quantized else 1e-4)
    close(twin(IDS), model(IDS), 0)
    pe.layers.enable_lora(model, 3)
    close(model(IDS), twin(IDS))


@pytest.mark.once
def test_weights_with_adapters_and_without_load_into_each_other(tmp_path):
    adapted, plain = (
        with_adapters(randomize(pe.models.CausalLM(**SIZE))),
        pe.models.CausalLM(**SIZE),
    )
    adapted.save_weights(tmp_path / "adapted.weights.h5")
    plain.load_weights(tmp_path / "adapted.weights.h5")
    close(plain(IDS), adapted(IDS), 1e-4)
    randomize(plain, 1).save_weights(tmp_path / "plain.weights.h5")
    adapted.load_weights(tmp_path / "plain.weights.h5")
    close(adapted(IDS), plain(IDS))
    adapted.compile(keras.optimizers.SGD(0.5))
    adapted.train_on_batch(IDS, LABELS)
    differ(adapted(IDS), plain(IDS))


def test_a_head_thawed_beside_lora_stays_so(tmp_path):
    model = with_adapters(pe.models.SequenceClassifier(**SIZE))
    model.head.trainable = True
    assert len(reloaded(model, tmp_path).trainable_weights) == 6


def test_freezing_and_thawing_a_model_with_adapters_is_saved_as_it_is(tmp_path):
    model = with_adapters(pe.models.CausalLM(**SIZE))
    for trainable in (False, True):
        model.trainable = trainable
        assert flags(reloaded(model, tmp_path)) == flags(model)


@pytest.mark.parametrize("mode", ["awq", *map(once, ["gptq", "int4", "float8"])])
def test_other_quantization_modes_survive_saving(mode, tmp_path):
    model = randomize(pe.models.CausalLM(**SIZE))
    before, config = array(model(IDS)), None
    if mode in ("gptq", "awq"):
        kind = getattr(keras.quantizers, f"{mode.upper()}Config")
        texts = list(np.random.default_rng(0).integers(1, 12, (4, 1, 8)))
        config = kind(texts, lambda x: x, num_samples=4, sequence_length=8, group_size=4)
    model.quantize(mode, config=config)
    differ(model(IDS), before)
    assert np.corrcoef(array(model(IDS)).ravel(), before.ravel())[0, 1] > 0.8
    twin = reloaded(model, tmp_path)
    close(twin(IDS), model(IDS), 0)
    close(cloned(twin)(IDS), model(IDS), 0)


def test_an_assigned_policy_acts_at_once_and_after_reloading(tmp_path):
    model = randomize(pe.models.CausalLM(**SIZE))
    model.predict(IDS, verbose=0)
    model.dtype_policy = "mixed_float16"
    expected = randomize(pe.models.CausalLM(**SIZE, dtype="mixed_float16"))(IDS)
    assert model.predict(IDS, verbose=0).dtype == "float16"
    for twin in (model, reloaded(model, tmp_path)):
        assert twin(IDS).dtype == expected.dtype
        close(twin(IDS), expected, 0)
    with pytest.raises(ValueError, match="already float32"):
        model.dtype_policy = "float16"


@pytest.mark.once
def test_the_global_policy_at_loading_changes_nothing(tmp_path):
    model = randomize(pe.models.CausalLM(**SIZE, position="learned"))
    keras.config.set_dtype_policy("mixed_bfloat16")
    for twin in (reloaded(model, tmp_path), cloned(model)):
        close(twin(IDS), model(IDS), 0)


@keras.saving.register_keras_serializable(package="tests")
class Tagger(keras.Model):
    """Stock layers stand before the block and after it."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.a = keras.layers.Embedding(12, 8, mask_zero=True)
        self.b, self.c = pe.layers.TransformerEncoder(16, 2), keras.layers.Dense(12)

    def call(self, ids):
        return self.c(self.b(self.a(ids)))


@pytest.mark.once
def test_a_subclassed_model_trains_on_with_int8_and_lora(tmp_path):
    model = Tagger()
    model(IDS)
    randomize(model).quantize("int8")
    with_adapters(model).compile("adam", pe.training.TokenCrossEntropy(), run_eagerly=True)
    model.train_on_batch(IDS, LABELS)
    twin = reloaded(model, tmp_path)
    for each in (model, twin):
        each.train_on_batch(IDS, LABELS)
    close(twin(IDS), model(IDS))
