"""Lowers the models for accelerators. Needs the JAX backend, and no accelerator."""

from functools import partial
from unittest import mock

import jax
import keras

import keras_pe as pe
from keras_pe.generation.loop import Request
from tests.distribution.test_lowering import CASES
from tests.helpers import SIZE


def ids(*shape, dtype="int32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def train_step(model, length):
    model.compile(pe.training.BlockMuon() if hasattr(model, "source_vocabulary_size") else "adam")
    model.optimizer.build(model.trainable_variables)
    groups = (
        model.trainable_variables,
        model.non_trainable_variables,
        model.optimizer.variables,
        model.metrics_variables,
    )
    batch = ids(256, length)
    x, y = {"token_ids": batch, "segment_ids": batch}, batch
    if isinstance(model, pe.models.Seq2SeqTransformer):
        x = {f"{side}_{name}": batch for side in ("encoder", "decoder") for name in x}
    if isinstance(model, pe.models.SequenceClassifier):
        x, y = batch, ids(256)
    return model.train_step, (tuple([v.value for v in group] for group in groups), (x, y))


def generation_loop(model, length, **options):
    def run(values, request):
        with keras.StatelessScope(list(zip(model.weights, values, strict=True))):
            return model.generator.loop(**options).run(request)

    settings = model.generator.loop(**options).options.settings()
    prompt, source = (ids(256, length), ids(256, length, dtype="bool")), ()
    if isinstance(model, pe.models.Seq2SeqTransformer):
        prompt, source = (ids(256, 1), ids(256, 1, dtype="bool")), prompt
    request = Request(*prompt, None, source, ids(256), ids(256, 16, dtype="float32"), settings)
    return run, ([v.value for v in model.weights], request)


def lower(function, arguments):
    """The text of the program for each platform."""
    texts = []
    for platform, default in (("tpu", "tpu"), ("cuda", "gpu")):
        # The package chooses its kernels by the default backend, so each is traced anew.
        with mock.patch("jax.default_backend", return_value=default):
            export = jax.export.export(jax.jit(partial(function)), platforms=[platform])
            texts.append(export(*arguments).mlir_module())
    return texts


def lower_all():
    # Otherwise JAX would turn any float64 into float32 without a word.
    jax.config.update("jax_enable_x64", True)
    results = {}
    for label, (name, scheme, length, dtype, search) in CASES.items():
        options = {"position": scheme, "dropout": 0.1, "max_length": 2 * length, "dtype": dtype}
        model = getattr(pe.models, name)(**SIZE, **options)
        results[label] = lower(*train_step(model, length))
        if search is not None:
            results[label] += lower(*generation_loop(model, length, **search))
    return results
