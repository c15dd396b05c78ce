"""Models as users write them, under Keras's default settings. Only the import differs."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

from benchmarks.work import tools
from benchmarks.work.layers import layers_of
from benchmarks.worker import Job

_PATCH = 4


def _classifier(layers: Any, p: SimpleNamespace, inputs: Any, x: Any) -> keras.Model:
    for _ in range(p.layers):
        x = layers.TransformerEncoder(p.inner, p.heads, tools.DROPOUT, p.activation)(x)
    outputs = keras.layers.Dense(2, "softmax")(keras.layers.GlobalAveragePooling1D()(x))
    model = tools.randomize(keras.Model(inputs, outputs))
    model.compile("adam", "sparse_categorical_crossentropy")
    return model


def _vit(layers: Any, p: SimpleNamespace) -> tuple[keras.Model, list[np.ndarray]]:
    side = round(p.length**0.5) * _PATCH
    images = keras.Input((side, side, 3))
    x = keras.layers.Reshape((-1, p.width))(keras.layers.Conv2D(p.width, _PATCH, _PATCH)(images))
    model = _classifier(layers, p, images, x + layers.PositionEmbedding(x.shape[1])(x))
    return model, [tools.normal(p.batch, side, side, 3, seed=seed) for seed in range(p.steps)]


def _text(layers: Any, p: SimpleNamespace) -> tuple[keras.Model, list[np.ndarray]]:
    """Each batch is as long as its longest row, as from `tf.data`'s `padded_batch`."""
    ids = keras.Input((None,), dtype="int32")
    x = layers.TokenAndPositionEmbedding(p.vocabulary, p.length, p.width, mask_zero=True)(ids)
    lengths = np.linspace(p.length, p.length // 4, p.steps, dtype=int)
    batches = [tools.token_ids(p, n) * tools.real_tokens(p.batch, n) for n in lengths]
    return _classifier(layers, p, ids, x), batches


def run(side: str, p: SimpleNamespace) -> Job:
    model, batches = {"vit": _vit, "text": _text}[p.model](layers_of(side), p)
    weights = model.get_weights()

    def first_outputs(_: Any) -> list[np.ndarray]:
        model.set_weights(weights)
        return [model.predict_on_batch(batches[0])]

    def call() -> Any:
        return [tools.to_numpy(model(x)) for x in batches]

    if p.task == "call":
        return Job(call, first_outputs)
    items = [(x, np.arange(len(x)) % 2) for x in batches]
    dataset = tools.dataset_of(items) if tools.BACKEND == "tensorflow" else None

    def stream(method: Any) -> Any:
        return method((item for item in items) if dataset is None else dataset, verbose=0)

    if p.task == "fit":
        method = partial(model.fit, steps_per_epoch=p.steps, shuffle=False)
    else:
        method = partial(model.predict, steps=p.steps)
    return Job(partial(stream, method), first_outputs)
