"""Large tensors on torch's CPU, where touching fresh memory costs more than computing on it."""

import math
from collections.abc import Iterable

import numpy as np

from keras_pe.backend.tensors import NAME, Shape, Tensor, torch_is_tracing

if NAME == "torch":
    import torch

_CHUNK = 2**18
_LARGE_BYTES = 2**22  # From here on NumPy asks Linux for huge pages, which torch does not.


def chunks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Matching runs of rows, so few that temporaries of the first tensor's size stay in cache."""
    first = tensors[0]
    if not is_plain_on_cpu(first):
        return [tensors]
    rows = max(_CHUNK // first.shape[-1], 1)
    return zip(*(x.split(rows) for x in tensors), strict=True)


def large_empty(shape: Shape, *operands: Tensor) -> Tensor | None:
    """An unset tensor that is quick to touch, or None where torch's own would be as quick."""
    like = operands[0]
    size = math.prod(shape) * like.itemsize
    # A size that is being traced must not be compared.
    if not isinstance(size, int) or torch.compiler.is_compiling() or size < _LARGE_BYTES:
        return None
    if not is_plain_on_cpu(*operands):
        return None
    storage = torch.from_numpy(np.empty(size, "uint8")).untyped_storage()
    return like.new_empty(0).set_(storage, 0, tuple(shape))


def is_plain_on_cpu(*tensors: Tensor | None) -> bool:
    """Whether all are in main memory, and no tracer, autocast or `vmap` rewrites operations."""
    if torch_is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    kinds = torch.Tensor, torch.nn.Parameter
    return all(
        x is None or (type(x) in kinds and x.is_cpu and torch.func.debug_unwrap(x) is x)
        for x in tensors
    )
