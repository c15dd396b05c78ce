"""torch's attention kernels. `backend/attention.py` says what the public functions do."""

from contextlib import nullcontext

import torch
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from keras_pe.backend import torch_autograd as autograd
from keras_pe.backend import torch_random
from keras_pe.backend.pattern import (
    Pattern,
    has_earlier_key,
    kernel_width,
    widened,
    with_padding_feature,
)
from keras_pe.backend.tensors import Tensor

#: cuDNN takes a bias only while that needs no gradient. Of these, the first always takes it.
_BUT_CUDNN = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, pattern: Pattern
) -> Tensor | None:
    (rate, generator), key_mask = pattern.dropout or (0.0, None), pattern.key_mask
    if pattern.window or not takes_dense_mask(queries, values, False, rate):
        return None
    if key_mask is not None and not (pattern.causal and autograd.is_on_cuda(queries)):
        return None  # `dense_attention` serves these.
    scale = queries.shape[3] ** -0.5
    if key_mask is not None:
        key_mask = torch.as_tensor(key_mask, device=keys.device)
        queries, keys = with_padding_feature(queries, keys, key_mask)
    with torch_random.seeded(generator, queries):
        attended = _run(queries, keys, values, None, rate, pattern.causal, scale)
    return attended if key_mask is None else torch.where(has_earlier_key(key_mask), attended, 0)


def takes_dense_mask(queries: Tensor, values: Tensor, biased: bool, rate: float) -> bool:
    # The kernels have no forward-mode derivative, and do not export to ONNX.
    if torch.jit.is_tracing() or autograd.is_transformed():
        return False
    if not autograd.is_on_cuda(queries):  # Apple's GPUs have no kernel for training.
        return queries.is_cpu and not (biased or rate) and queries.shape[3] == values.shape[3]
    # The memory-efficient kernel takes the most. torch picks a faster one where it can.
    sample = queries.new_empty((1, 1, 2, kernel_width(queries.shape[3], values.shape[3])))
    return cuda.can_use_efficient_attention(
        cuda.SDPAParams(*[sample] * 3, None, rate, False, False)
    )


def dense_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    bias: Tensor | None,
    rate: float,
) -> Tensor:
    mask = visible
    if bias is not None:
        mask = bias if visible is None else torch.where(visible, bias, -torch.inf)
        # Only differences within a row matter, and half precision keeps those near zero best.
        highest = mask.detach().amax(3, keepdim=True)
        mask = torch.where(highest.isneginf(), 0, mask - highest).to(queries.dtype)
        if mask.requires_grad and not queries.requires_grad:
            queries = queries.detach().requires_grad_()  # Or torch saves too little for `bias`.
    if mask is not None and autograd.is_on_cuda(queries):
        mask = mask.expand(*mask.shape[:3], keys.shape[2]).contiguous()
        if bias is None:  # cuDNN gives NaN for a query that sees no key.
            mask = mask | ~mask.any(3, keepdim=True)
    # Kernels drop different weights for one seed. So a pass without gradients, such as the first
    # of a reentrant checkpoint, must not take another kernel than a pass with them.
    is_pinned = bias is not None and rate and not autograd.is_tracing()
    with sdpa_kernel(_BUT_CUDNN) if is_pinned else nullcontext():
        return _run(queries, keys, values, mask, rate, False, queries.shape[3] ** -0.5)


def _run(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    rate: float,
    causal: bool,
    scale: float,
) -> Tensor:
    run = torch.nn.functional.scaled_dot_product_attention
    (batch, heads, length, _), (_, shared, _, value_dim) = queries.shape, values.shape
    if not autograd.is_on_cuda(queries):
        return run(queries, keys, values, mask, is_causal=causal, enable_gqa=heads != shared)
    width = kernel_width(queries.shape[3], value_dim)
    queries, keys, values = (widened(x, width) for x in (queries, keys, values))
    # Only the flash kernel is sure to take grouped heads, and it takes no mask and no float32.
    if heads != shared and not causal and (mask is None or mask.shape[1:3] == (1, 1)):
        queries = queries.reshape(batch, shared, -1, width)  # A group's queries form one head.
    elif heads != shared:
        keys, values = (x.repeat_interleave(heads // shared, 1) for x in (keys, values))
    attended = run(queries, keys, values, mask, rate, causal, scale=scale)
    attended = attended.reshape(batch, heads, length, width)
    return attended if width == value_dim else attended[..., :value_dim]
