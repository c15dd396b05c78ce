"""torch's overrides. The portable function of the same name says what each does.

Most of the short ones skip the argument checks of `keras.ops`, which outlast a small product.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import torch
import torch.utils.checkpoint
from keras import ops

from keras_pe.backend import (
    torch_attention,
    torch_calls,
    torch_products,
    torch_random,
    torch_replay,
)
from keras_pe.backend import torch_autograd as autograd
from keras_pe.backend.overrides import PORTABLE
from keras_pe.backend.tensors import Shape, Tensor
from keras_pe.backend.torch_calls import in_generation

compile_function = torch_calls.compile_function
inference_mode = torch.inference_mode
has_autocast = autograd.has_autocast
once_per_call = torch_calls.once_per_call
once_per_step = torch_calls.once_per_step
linear = torch_products.linear
round_rows = torch_products.round_rows
int8_product = torch_products.int8_product
fused_attention = torch_attention.fused_attention
takes_dense_mask = torch_attention.takes_dense_mask
dense_attention = torch_attention.dense_attention
random_words = torch_random.random_words
dropout_factors = torch_random.dropout_factors
fused_dropout = torch_random.fused_dropout
seeded = torch_random.seeded


def is_traced(x: Tensor) -> bool:
    if autograd.is_tracing() or x.is_meta or torch_replay.in_step():
        return True
    return torch._C._are_functorch_transforms_active()


def to_numpy(x: Tensor) -> np.ndarray:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy(force=True)


def local_parts(x: Any) -> list[Tensor]:
    return [x.to_local() if hasattr(x, "to_local") else x]


def is_ragged(x: Any) -> bool:
    return x.is_nested if isinstance(x, torch.Tensor) else PORTABLE["is_ragged"](x)


def on_cpu(x: Tensor) -> bool:
    return x.is_cpu


def is_off_device(x: Any) -> bool:
    if not isinstance(x, torch.Tensor) or not x.is_cpu or autograd.is_tracing():
        return False
    return not ops.convert_to_tensor(0).is_cpu


def is_inferring_shapes() -> bool:
    return ops.convert_to_tensor(0).is_meta


def repeated(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return torch_replay.Replay(step)


def gains_from_threads() -> bool:
    return False


def while_loop(condition: Callable[[Any], Tensor], body: Callable[[Any], Any], state: Any) -> Any:
    while condition(state):
        state = body(state)
    return state


def update_slots(cache: Tensor, start: int | Tensor, update: Tensor) -> Tensor:
    if not isinstance(start, int):
        return cache.index_copy_(
            2, start + torch.arange(update.shape[2], device=cache.device), update
        )
    # A cache that is too short grows. Its slots after the update then hold anything.
    count, sizes = update.shape[2], list(cache.shape)
    if start + count > sizes[2]:
        sizes[2] = start + count + max(start + count, 15 * count)
        old, cache = cache, cache.new_empty(sizes)
        cache.narrow(2, 0, old.shape[2]).copy_(old)
    cache.narrow(2, start, count).copy_(update)
    return cache


def size_as_tensor(dimension: Any, like: Tensor) -> Tensor:
    # Keras would turn a symbolic size into a number, which fixes it in an export.
    if isinstance(dimension, torch.SymInt):
        return like.new_full((), dimension, dtype=torch.int32)
    return PORTABLE["size_as_tensor"](dimension, like)


def constant(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.as_tensor(values, device=like.device)  # `torch.compile` stops at Keras's version.


def cast(x: Tensor | keras.Variable, dtype: Any) -> Tensor:
    if isinstance(x, keras.Variable):
        x = x.value
        if x.dtype != dtype and isinstance(x, torch.nn.Parameter):
            return _converted(x, dtype)
    return x if x.dtype == dtype else x.to(dtype)


@once_per_call
def _converted(weight: Tensor, dtype: Any) -> Tensor:
    return weight.to(dtype)


def reshape(x: Tensor, sizes: Shape) -> Tensor:
    return x.reshape(sizes)


def take(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    # Keras's version does not export.
    x = x if torch.is_tensor(x) else ops.convert_to_tensor(x)
    indices = indices if torch.is_tensor(indices) else constant(indices, x)
    axis %= x.dim()
    sizes = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return x.index_select(axis, indices.reshape(-1)).reshape(sizes)


def take_per_row(x: Tensor, indices: Tensor) -> Tensor:
    # Keras's version does not export.
    axis, rest = indices.dim() - 1, x.shape[indices.dim() :]
    return x.gather(axis, indices.long()[(..., *[None] * len(rest))].expand(*indices.shape, *rest))


def where(condition: Tensor, x: Tensor | float, y: Tensor | float) -> Tensor:
    return torch.where(condition, x, y)


def zero_unless(condition: Tensor, x: Tensor) -> Tensor:
    if autograd.is_plain_on_cpu(x, condition) and not torch_replay.in_step():
        # On a CPU `where` is not vectorized, and takes longer than these checks.
        if condition.all():
            return x
        if x.detach().sum().isfinite():
            return x * condition.to(x.dtype)
    return torch.where(condition, x, 0)


def masked_fill(scores: Tensor, visible: Tensor, lowest: float, finite: bool) -> Tensor:
    if not finite:
        return PORTABLE["masked_fill"](scores, visible, lowest, finite)
    # `lowest` is so negative that adding a finite score leaves it unchanged. Adding is
    # vectorized, and its gradient costs nothing.
    return scores + torch.where(visible, 0.0, lowest)


def swap_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2)


def segment_sum(values: Tensor, segments: Tensor, count: int) -> Tensor:
    return values.new_zeros(count).index_add(0, segments, values)  # Keras's waits for the device.


def inner_products(left: Tensor, right: Tensor) -> Tensor:
    right = cast(right, left.dtype)
    # `linear` puts large results, such as the logits of a batch, on huge pages.
    return left @ right.transpose(2, 3) if left.dim() == 4 else linear(left, right.T)


def rotate_halves(x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    if not in_generation():
        return PORTABLE["rotate_halves"](x, sin, cos)
    signed_sin, cos = _for_both_halves(None, sin, cos)
    return (x * cos).addcmul_(x.roll(sin.shape[-1], -1), signed_sin)


@once_per_step
def _for_both_halves(_: None, sin: Tensor, cos: Tensor) -> tuple[Tensor, Tensor]:
    return torch.cat([-sin, sin], -1), torch.cat([cos, cos], -1)


def rms_norm(x: Tensor, scale: Any, epsilon: float) -> Tensor:
    if not in_generation():
        return PORTABLE["rms_norm"](x, scale, epsilon)
    return torch.rms_norm(x, x.shape[-1:], cast(scale, x.dtype), epsilon)


def layer_norm(x: Tensor, layer: keras.layers.LayerNormalization) -> Tensor:
    # Keras's version reads the width from `x`, which ONNX export cannot follow.
    dtype, *arguments = _norm_arguments(layer, x.dtype)
    return cast(torch.layer_norm(cast(x, dtype), *arguments), x.dtype)


@once_per_call
def _norm_arguments(layer: keras.layers.LayerNormalization, dtype: Any) -> tuple[Any, ...]:
    dtype = torch.promote_types(dtype, torch.float32)
    scale, shift = (v if v is None else cast(v, dtype) for v in (layer.gamma, layer.beta))
    return dtype, layer.gamma.shape, scale, shift, layer.epsilon


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(x, -1)


def exp_in_place(x: Tensor, shift: Tensor) -> Tensor:
    return x.sub_(shift).exp_()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return total.addmm_(left.T, right)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    values, places = x.max(-1, keepdim=True) if k == 1 else x.topk(k)
    return values, places.int()


def cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    if autograd.is_transformed():
        return PORTABLE["cross_entropy"](logits, labels, smoothing)
    rows = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1, 1).long()
    return autograd.CrossEntropy.apply(*rows, smoothing).reshape(labels.shape)


def needs_gradient(x: Tensor) -> bool:
    return x.requires_grad


def checkpoint(function: Callable[..., tuple[Any, Any]], *floats: Tensor) -> tuple[Any, Any]:
    if autograd.is_transformed():
        return function(*floats)
    return torch.utils.checkpoint.checkpoint(function, *floats, use_reentrant=False)


def map_rows(
    apply: Callable[..., Tensor], rows: Tensor, common: list[Tensor], calls_layer: bool
) -> Tensor:
    if autograd.is_plain_on_cpu(rows, *common):
        # A torch module in the layer reads its own parameters, where only a checkpoint sees them.
        detached = (0, rows[0].detach(), [x.detach() for x in common])
        if not (calls_layer and torch.is_grad_enabled() and apply(*detached).requires_grad):
            return autograd.MapRows.apply(apply, rows, *common)
    if torch.is_grad_enabled() and not autograd.is_transformed():
        # On CUDA the attention kernel draws its dropout from torch's generator.
        options = {"use_reentrant": False, "preserve_rng_state": autograd.is_on_cuda(rows)}
        apply = partial(torch.utils.checkpoint.checkpoint, apply, **options)
    return PORTABLE["map_rows"](apply, rows, common, calls_layer)
