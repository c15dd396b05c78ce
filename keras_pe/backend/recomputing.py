"""A loop whose backward pass stores nothing per iteration."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
from keras import ops

from keras_pe.backend.memory import is_plain_on_cpu
from keras_pe.backend.operations import indices
from keras_pe.backend.tensors import NAME, Tensor, is_float

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch

    class _Mapped(torch.autograd.Function):
        """Leaves nothing allocated per row, where a checkpoint per row would fragment the heap."""

        @staticmethod
        def forward(
            context: Any, apply: Callable[..., Tensor], first: Tensor, *common: Tensor
        ) -> Tensor:
            context.apply_row, rows = apply, torch.empty_like(first)
            context.save_for_backward(first, *common)
            for index, row in enumerate(first):
                rows[index] = apply(index, row, common)
            return rows

        @staticmethod
        def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            (first, *common), again = context.saved_tensors, torch.is_grad_enabled()
            wanted = [i for i, needed in enumerate(context.needs_input_grad[1:]) if needed]
            totals = {i: torch.zeros_like((first, *common)[i]) for i in wanted}
            for index in range(len(first)):
                with torch.enable_grad():
                    row, *rest = sources = [x.view_as(x) for x in (first[index], *common)]
                    output = context.apply_row(index, row, rest)
                if not output.requires_grad:
                    break
                found = torch.autograd.grad(
                    output,
                    [sources[i] for i in wanted],
                    upstream[index],
                    create_graph=again,
                    allow_unused=True,
                )
                for i, gradient in zip(wanted, found, strict=True):
                    if gradient is not None:
                        (totals[i] if i else totals[i][index]).add_(gradient)
            return None, *map(totals.get, range(1 + len(common)))


def map_recomputed(
    function: Callable[..., Tensor],
    stacked: Sequence[Tensor],
    shared: Sequence[Tensor],
    layer: keras.layers.Layer | None,
) -> Tensor:
    """Stacks `function(*row, *shared)` for each row of `stacked`, one row at a time.

    The backward pass computes each row again, so nothing is stored per row. Gradients reach the
    first tensor of `stacked`, whose shape the result has, the floats in `shared`, and the weights
    of `layer`.
    """
    variables = [] if layer is None else list(filter(is_float, layer.weights))
    first, others = stacked[0], stacked[1:]
    floats = [i for i, x in enumerate(shared) if x is not None and is_float(x)]
    common = [*(shared[i] for i in floats), *(variable.value for variable in variables)]

    def apply(index: Any, row: Tensor, common: Sequence[Tensor]) -> Tensor:
        watched = dict(zip(floats, common, strict=False))
        rest = [watched.get(i, x) for i, x in enumerate(shared)]
        # On torch the second run comes after the caller's own scope has ended.
        with keras.StatelessScope(list(zip(variables, common[len(floats) :], strict=True))):
            return function(row, *(x[index] for x in others), *rest)

    if NAME == "tensorflow":
        return _map_in_tensorflow(apply, first, [tf.convert_to_tensor(x) for x in common])
    if NAME == "jax" and any(isinstance(x, jax.core.Tracer) for x in (*stacked, *shared, *common)):
        once = jax.checkpoint(lambda index, row: apply(index, row, common))
        return jax.lax.map(lambda pair: once(*pair), (indices(len(first)), first))
    if NAME == "torch" and is_plain_on_cpu(first, *common):
        # A torch module in `layer` reads its parameters itself, where only a checkpoint sees it.
        probed = layer is not None and torch.is_grad_enabled()
        if not (probed and apply(0, first[0].detach(), [x.detach() for x in common]).requires_grad):
            return _Mapped.apply(apply, first, *common)
    run: Callable[..., Tensor] = apply
    if NAME == "torch" and torch.is_grad_enabled():
        from torch.utils.checkpoint import checkpoint

        run = partial(checkpoint, apply, use_reentrant=False, preserve_rng_state=False)
    return ops.stack([run(index, row, common) for index, row in enumerate(first)])


def _map_in_tensorflow(apply: Callable[..., Tensor], first: Tensor, common: list[Tensor]) -> Tensor:
    # A loop's own gradient stores every iteration, so the backward pass is a second loop.
    count = first.shape[0]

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

    return mapped(first, *common)
