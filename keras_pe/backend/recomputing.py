"""A loop whose backward pass stores nothing per iteration."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_pe.backend.tensors import NAME, Tensor, is_float

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch


def map_recomputed(
    function: Callable[..., Tensor],
    stacked: Sequence[Tensor],
    shared: Sequence[Tensor],
    variables: Sequence[keras.Variable],
) -> Tensor:
    """Stacks `function(*row, *shared)` for each row of `stacked`, one row at a time.

    The backward pass computes each row again, so nothing is stored per row. Gradients reach the
    first tensor of `stacked`, whose shape the result has, the floats in `shared`, and `variables`.
    """
    if NAME == "tensorflow":
        return _map_in_tensorflow(function, stacked, shared, variables)
    values = [variable.value for variable in variables]

    def apply(*row: Tensor) -> Tensor:
        # On torch the second run comes after the caller's own scope has ended.
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            return function(*row, *shared)

    if NAME == "jax" and any(isinstance(x, jax.core.Tracer) for x in (*stacked, *shared, *values)):
        return jax.lax.map(jax.checkpoint(lambda row: apply(*row)), tuple(stacked))
    run: Callable[..., Tensor] = apply
    if NAME == "torch" and torch.is_grad_enabled():
        from torch.utils.checkpoint import checkpoint

        run = partial(checkpoint, apply, use_reentrant=False, preserve_rng_state=False)
    return ops.stack([run(*row) for row in zip(*stacked, strict=True)])


def _map_in_tensorflow(
    function: Callable[..., Tensor],
    stacked: Sequence[Tensor],
    shared: Sequence[Tensor],
    variables: Sequence[keras.Variable],
) -> Tensor:
    # A loop's own gradient stores every iteration, so the backward pass is a second loop.
    first, others = stacked[0], stacked[1:]
    floats = [i for i, x in enumerate(shared) if x is not None and is_float(x)]
    count, split = first.shape[0], len(floats)

    def apply(index: Tensor, row: Tensor, common: Sequence[Tensor]) -> Tensor:
        watched = dict(zip(floats, common, strict=False))
        rest = [watched.get(i, x) for i, x in enumerate(shared)]
        with keras.StatelessScope(list(zip(variables, common[split:], strict=True))):
            return function(row, *(x[index] for x in others), *rest)

    def repeat(body: Callable[..., Any], *state: Any) -> Any:
        def step(index: Tensor, rows: Tensor, *rest: Tensor) -> Any:
            row, *rest = body(index, *rest)
            # LiteRT has no tensor arrays.
            return index + 1, tf.where(tf.equal(places, index), row, rows), *rest

        places = tf.reshape(tf.range(count), (count,) + (1,) * (len(first.shape) - 1))
        start = (0, tf.zeros_like(first), *state)
        return tf.while_loop(lambda i, *_: i < count, step, start, parallel_iterations=1)[1:]

    @tf.custom_gradient
    def mapped(first: Tensor, *common: Tensor) -> Any:
        def backward(upstream: Tensor) -> Any:
            def row_gradients(index: Tensor, *sums: Tensor) -> Any:
                sources = [first[index], *map(tf.identity, common)]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    output = apply(index, sources[0], sources[1:])
                found = tape.gradient(output, sources, upstream[index], "zero")
                totals = (
                    tf.reshape(a + b, tf.shape(a)) for a, b in zip(sums, found[1:], strict=True)
                )
                return found[0], *totals

            return repeat(row_gradients, *map(tf.zeros_like, common))

        fixed = [tf.stop_gradient(x) for x in (first, *common)]
        return repeat(lambda i: [apply(i, fixed[0][i], fixed[1:])])[0], backward

    values = [tf.convert_to_tensor(variable.value) for variable in variables]
    return mapped(first, *(shared[i] for i in floats), *values)
