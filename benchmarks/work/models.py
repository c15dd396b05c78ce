"""The reference models on random tokens, with random weights."""

import tempfile
from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

import keras_pe as pe
from benchmarks.cases import CT2, OURS
from benchmarks.work import ctranslate, hub, hub_search, tools
from benchmarks.worker import Job, UnsupportedError


def _twin(model: Any, p: SimpleNamespace, training: bool = False) -> hub.Twin:
    return hub.Twin(model, tools.DROPOUT if training else hub.inference_dropout(p.fused))


def _generate(side: str, model: Any, p: SimpleNamespace, beams: int) -> Job:
    ids, limits = tools.token_ids(p, p.length), [p.steps] * p.batch
    if side == OURS:
        return Job(partial(model.generate, ids, p.steps, beams, end_token_id=None), tunable=False)
    if side == CT2:
        parts = np.array_split(ids, min(ctranslate.CORES, p.batch) if p.parallel else 1)
        batches = [(part.tolist(), limits[: len(part)]) for part in parts]
        return Job(partial(ctranslate.Search(model, beams, None, p.parallel), batches))
    search = hub_search.Search(_twin(model, p), beams, None, p.xla, p.sampler)
    return Job(partial(search, ids, limits, p.steps))


def decode(side: str, p: SimpleNamespace) -> Job:
    model = tools.randomize(tools.reference_model(pe.models.Seq2SeqTransformer, p))
    return _generate(side, model, p, p.beams)


def language_model(side: str, p: SimpleNamespace) -> Job:
    model = tools.randomize(tools.reference_model(pe.models.CausalLM, p))
    if p.task == "generate":
        return _generate(side, model, p, 1)
    rows = [tools.token_ids(p, p.length + 1, seed) for seed in range(p.steps)]
    batches = [(ids[:, :-1], ids[:, 1:]) for ids in rows]
    loss = pe.training.TokenCrossEntropy()
    if side != OURS:
        model = _twin(model, p, training=True).model
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    return tools.fit_job(model, loss, batches, batches[0], p.xla)


def padded(side: str, p: SimpleNamespace) -> Job:
    """`fit`, `evaluate` or `predict` on NumPy arrays that are mostly padding."""
    kind, seeds = getattr(pe.models, p.model), range(p.steps)
    model = tools.randomize(tools.reference_model(kind, p))
    ids = np.concatenate(
        [tools.token_ids(p, p.length, n) * tools.mostly_padding(p, n) for n in seeds]
    )
    x, y = (
        ids,
        ids[:, 0] % 2 if p.model == "SequenceClassifier" else np.roll(ids, -1, 1) * (ids > 0),
    )
    if p.model == "Seq2SeqTransformer":
        x = (ids, ids) if side != OURS else {"encoder_token_ids": ids, "decoder_token_ids": ids}
    loss = "sparse_categorical_crossentropy"
    if side != OURS:
        model = _twin(model, p, p.task == "fit").model
        by_row = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        loss = by_row if y.ndim == 1 else hub.token_loss(0)
    tools.compile_model(model, loss, p.xla)
    weights, options = model.get_weights(), {"batch_size": p.batch, "verbose": 0}

    def batch(index: int) -> Any:
        return keras.tree.map_structure(lambda rows: np.split(rows, p.steps)[index], (x, y))

    def first_loss(_: Any) -> list[np.ndarray]:
        model.set_weights(weights)
        model.reset_metrics()
        return [np.float32(model.test_on_batch(*batch(0)))]

    data = (x,) if p.task == "predict" else (x, y)
    if tools.BACKEND == "tensorflow":  # Keras's own dataset of arrays would round the times up.
        counted = tools.library.data.experimental.assert_cardinality(p.steps)
        data, options = [tools.dataset_of(list(map(batch, seeds))).apply(counted)], {"verbose": 0}
    if p.task == "fit":
        options["shuffle"] = False
    run = partial(getattr(model, p.task), *data, **options)
    return Job(run, (lambda logits: [logits]) if p.task == "predict" else first_loss)


def classifier(side: str, p: SimpleNamespace) -> Job:
    if p.task == "serve" and tools.BACKEND == "torch":
        raise UnsupportedError("a SavedModel comes from TensorFlow or JAX")
    model = tools.randomize(tools.reference_model(pe.models.SequenceClassifier, p))
    model = model if side == OURS else _twin(model, p, p.task == "fit").model
    real = tools.real_tokens(p.batch, p.length)
    rows = [tools.token_ids(p, p.length, seed) * real for seed in range(p.steps)]
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    if p.task == "fit":
        batches = [(ids, ids[:, 0] % 2) for ids in rows]
        return tools.fit_job(model, loss, batches, batches[0], p.xla)
    if p.task == "predict":
        tools.compile_model(model, loss, p.xla)
        on_tensorflow = tools.BACKEND == "tensorflow"
        data = (tools.dataset_of(rows),) if on_tensorflow else (np.concatenate(rows), p.batch)
        run = partial(model.predict, *data, steps=p.steps, verbose=0)
        return Job(run, lambda logits: [logits])
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        served = tools.peer("tensorflow").saved_model.load(folder)
    return Job(lambda: served.serve(rows[0]).numpy(), lambda logits: [logits])
