"""Autograd functions that spare memory on torch, and the tests for when they may run.

On a CPU, touching fresh memory costs more than computing on it.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from keras_pe.backend.tensors import Shape, Tensor

_CHUNK = 2**18
_LARGE_BYTES = 2**22  # From here on NumPy asks Linux for huge pages, which torch does not.


def is_tracing() -> bool:
    """Whether torch is recording a graph, to compile or to export."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_transformed() -> bool:
    """Whether `torch.func` or forward mode is at work. They take only torch's own operations."""
    if torch.compiler.is_compiling():
        return False
    in_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return in_forward_mode or torch._C._are_functorch_transforms_active()


def is_on_cuda(x: Tensor) -> bool:
    return x.is_cuda


def has_autocast() -> bool:
    return torch.is_autocast_enabled("cpu")


def is_plain_on_cpu(*tensors: Tensor | None) -> bool:
    """Whether all are in main memory, and no tracer, transform or autocast rewrites operations."""
    if is_tracing() or is_transformed() or has_autocast():
        return False
    kinds = torch.Tensor, torch.nn.Parameter
    return all(x is None or (type(x) in kinds and x.is_cpu) for x in tensors)


def chunks(*tensors: Tensor) -> Iterable[tuple[Tensor, ...]]:
    """Matching runs of rows, so few that temporaries of the first tensor's size stay in cache."""
    first = tensors[0]
    if not is_plain_on_cpu(first):
        return [tensors]
    rows = max(_CHUNK // first.shape[-1], 1)
    return zip(*(x.split(rows) for x in tensors), strict=True)


def large_empty(shape: Shape, *operands: Tensor) -> Tensor | None:
    """An unset tensor on huge pages, or None where torch's own would be as quick to touch."""
    like = operands[0]
    size = math.prod(shape) * like.itemsize
    # A size that is being traced must not be compared.
    if not isinstance(size, int) or torch.compiler.is_compiling() or size < _LARGE_BYTES:
        return None
    if not is_plain_on_cpu(*operands):
        return None
    storage = torch.from_numpy(np.empty(size, "uint8")).untyped_storage()
    return like.new_empty(0).set_(storage, 0, tuple(shape))


class CrossEntropy(torch.autograd.Function):
    """Autograd would make six tensors of the logits' size. This makes only the gradient."""

    @staticmethod
    def forward(context: Any, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        context.save_for_backward(logits, labels)
        context.smoothing, scores = smoothing, []
        for part, ids in chunks(logits, labels):
            log_probs = torch.log_softmax(part, -1)
            chosen = log_probs.gather(-1, ids)[:, 0]
            scores.append(chosen.lerp(log_probs.mean(-1), smoothing) if smoothing else chosen)
        return -torch.cat(scores)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        (logits, labels), smoothing = context.saved_tensors, context.smoothing
        weights, floor = upstream[:, None], smoothing / logits.shape[-1]
        if torch.is_grad_enabled():  # A second derivative needs operations that are not in place.
            error = (torch.softmax(logits, -1) - floor) * weights
        else:
            error = large_empty(logits.shape, logits)
            error = torch.empty_like(logits) if error is None else error
            for part, weight, out in chunks(logits, weights, error):
                torch.softmax(part, -1, out=out).sub_(floor).mul_(weight)
        return error.scatter_add_(-1, labels, weights * (smoothing - 1)), None, None


class MapRows(torch.autograd.Function):
    """Leaves nothing allocated per row, where a checkpoint per row would fragment the heap."""

    @staticmethod
    def forward(
        context: Any, apply: Callable[..., Tensor], rows: Tensor, *common: Tensor
    ) -> Tensor:
        context.apply_row, results = apply, torch.empty_like(rows)
        context.save_for_backward(rows, *common)
        for index, row in enumerate(rows):
            results[index] = apply(index, row, common)
        return results

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, *common), second_order = context.saved_tensors, torch.is_grad_enabled()
        wanted = [i for i, needed in enumerate(context.needs_input_grad[1:]) if needed]
        totals = {i: torch.zeros_like((rows, *common)[i]) for i in wanted}
        for index in range(len(rows)):
            with torch.enable_grad():
                row, *rest = sources = [x.view_as(x) for x in (rows[index], *common)]
                output = context.apply_row(index, row, rest)
            if not output.requires_grad:
                break
            found = torch.autograd.grad(
                output,
                [sources[i] for i in wanted],
                upstream[index],
                create_graph=second_order,
                allow_unused=True,
            )
            for i, gradient in zip(wanted, found, strict=True):
                if gradient is not None:
                    (totals[i] if i else totals[i][index]).add_(gradient)
        return None, *map(totals.get, range(1 + len(common)))
