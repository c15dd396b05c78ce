"""When a step of `fit` or `evaluate` leaves the output layer to the loss.

The model's outputs are then the vectors before that layer. Nothing but the loss may read them.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Tensor, distribution
from keras_pe.layers import probe
from keras_pe.layers.embeddings.token_embedding import TokenEmbedding
from keras_pe.layers.sublayers import is_plain
from keras_pe.models.customizing import READERS, has_hooks, overrides
from keras_pe.training.fused_loss import summed_cross_entropy
from keras_pe.training.loss import TokenCrossEntropy

#: With fewer tokens, the logits are too small to matter.
MIN_VOCABULARY = 4000
_LOSSES = TokenCrossEntropy, keras.losses.SparseCategoricalCrossentropy


class _Step(threading.local):
    model: Any = None


_STEP = _Step()


def is_fused(model: Any) -> bool:
    return _STEP.model is model


@contextmanager
def fusing_loss(model: Any) -> Iterator[None]:
    """The scope of a `train_step` or a `test_step`."""
    outer, _STEP.model = _STEP.model, model if _can_fuse(model) else None
    try:
        yield
    finally:
        _STEP.model = outer


def is_plain_loss(loss: Any, others: Any) -> bool:
    """Whether it is a mean cross-entropy, with none of the `others`: metrics and loss weights."""
    is_mean = type(loss) in _LOSSES and loss.reduction in ("sum_over_batch_size", "mean")
    return (
        is_mean and loss.dtype == "float32" and all(x is None for x in keras.tree.flatten(others))
    )


def _can_fuse(model: Any) -> bool:
    embedding = model.embedding
    if not model._has_plain_loss or model.head is not None or type(embedding) is not TokenEmbedding:
        return False
    # Eager JAX would compile the loop for each step, and `torch.compile` is left to itself.
    is_compiled = bool(model.jit_compile and not model.run_eagerly)
    if backend.NAME != "tensorflow" and is_compiled != backend.COMPILES:
        return False
    table = embedding.table
    changes = table.reverse_dtype, table.logit_soft_cap, embedding.activity_regularizer
    readers = model, embedding, model._loss_scorer
    return (
        embedding.input_dim >= MIN_VOCABULARY
        and table.compute_dtype == embedding.compute_dtype == "float32"
        and is_plain(table)
        and all(change is None for change in changes)
        and not any(overrides(part, *READERS) or has_hooks(part) for part in readers)
        and not (probe.active() or backend.has_autocast() or distribution.is_distributed(model))
        and backend.on_cpu(ops.zeros(()))
    )


def fused_loss(
    model: Any, vectors: Tensor, labels: Tensor, counted: Tensor, weights: Any, training: bool
) -> Tensor:
    """What Keras's `compute_loss` gives for the logits of `vectors`."""
    arguments.shape("labels", labels.shape, batch=vectors.shape[0], length=vectors.shape[1])
    embedding, tied = model.embedding, model.embedding.table.tie_weights
    variables = [embedding.table.embeddings if tied else embedding.table.reverse_embeddings]
    table = backend.cast(variables[0], vectors.dtype)
    table = table if tied else ops.transpose(table)
    vectors = backend.reshape(vectors, (-1, vectors.shape[-1]))
    if embedding.output_bias:  # It is the weight of one more feature, which is always 1.
        variables.append(embedding.bias)
        table = ops.concatenate([table, backend.cast(embedding.bias, table.dtype)[:, None]], 1)
        vectors = ops.concatenate([vectors, ops.ones_like(vectors[:, :1])], 1)
    real = ops.cast(counted, "float32")
    total = summed_cross_entropy(
        vectors,
        table,
        ops.ravel(labels),
        ops.ravel(real if weights is None else real * ops.cast(weights, "float32")),
        getattr(model._loss_scorer, "label_smoothing", 0.0),
        (training, training and any(variable.trainable for variable in variables)),
    )
    penalties = (ops.sum(ops.cast(penalty, "float32")) for penalty in model.losses)
    return sum(penalties, ops.divide_no_nan(total, ops.sum(real)))
