"""Reductions over the last axis of logits, the largest tensor of a step."""

from keras import ops

from keras_pe.backend.memory import chunks
from keras_pe.backend.tensors import NAME, Tensor

if NAME == "torch":
    import torch


def logsumexp(x: Tensor) -> Tensor:
    """Not for gradients on torch, where it goes through `x` in parts."""
    if NAME != "torch":
        return ops.logsumexp(x, axis=-1)
    parts = [torch.logsumexp(part, -1) for [part] in chunks(x.reshape(-1, x.shape[-1]))]
    return torch.cat(parts).reshape(x.shape[:-1])


def peak(x: Tensor) -> Tensor:
    """The maximum, or NaN if there is one, which XLA's vectorized maximum may skip."""
    if NAME == "torch":
        return x.amax(-1)
    total = ops.sum(x, axis=-1)
    return ops.where(ops.isnan(total), total, ops.max(x, axis=-1))


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` highest values in falling order, and their int32 indices.

    One is found without sorting, and is the first of equal values on every backend.
    """
    if NAME == "torch":
        values, places = x.max(-1, keepdim=True) if k == 1 else x.topk(k)
        return values, places.int()
    if k > 1:
        return ops.top_k(x, k)
    places = ops.expand_dims(ops.cast(ops.argmax(x, axis=-1), "int32"), -1)
    return ops.max(x, axis=-1, keepdims=True), places
