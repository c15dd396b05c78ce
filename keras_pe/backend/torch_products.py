"""torch's products with weights. While generating on a CPU, each takes the quickest library."""

import warnings
from typing import Any
from weakref import WeakKeyDictionary

import keras
import torch

from keras_pe.backend import torch_autograd as autograd
from keras_pe.backend.overrides import PORTABLE
from keras_pe.backend.tensors import Tensor
from keras_pe.backend.torch_calls import in_generation, once_per_call, once_per_step

_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_HAS_MKL = torch.backends.mkl.is_available()
_HAS_ONEDNN = _HAS_MKL and hasattr(torch.ops.mkldnn, "_linear_pointwise")
_HAS_VNNI = _HAS_ONEDNN and getattr(torch.cpu, "_is_vnni_supported", bool)()
_HAS_FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines and hasattr(
    torch, "_make_per_tensor_quantized_tensor"
)

#: The least work for oneDNN. On AMD's CPUs it uses AVX-512, which MKL does not.
_ONEDNN_WORK = 2**21 if torch.backends.cpu.get_cpu_capability() == "AVX512" else float("inf")
#: The smallest kernel that is split between threads. On AMD's CPUs, MKL leaves few rows to one.
_SPLIT_WEIGHTS = 2**18 if _HAS_MKL and "AMD" in _CPU.get("cpu_name", "") else float("inf")
_FEW_ROWS = 32

#: For the storage of each int8 kernel, its state when it was packed, and the packed copy.
_PACKED: WeakKeyDictionary[Any, tuple[Any, Any]] = WeakKeyDictionary()


def linear(x: Tensor, kernel: Tensor, bias: Tensor | None = None, activation: Any = None) -> Tensor:
    y = _product(x.reshape(-1, kernel.shape[0]), kernel, bias)
    if activation is keras.activations.relu:
        y, activation = y.relu_(), None  # On the reshaped view, autograd would copy it.
    y = y.reshape(*x.shape[:-1], kernel.shape[1])
    return y if activation is None else activation(y)


def _product(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    if in_generation() and x.dtype == torch.float32 and autograd.is_plain_on_cpu(x, kernel):
        rows, weights = x.shape[0], kernel.numel()
        if _HAS_ONEDNN and weights * (rows + 8) >= _ONEDNN_WORK and torch.backends.mkldnn.enabled:
            return torch.ops.mkldnn._linear_pointwise.default(x, kernel.T, bias, "none", [], "")
        if rows <= _FEW_ROWS and weights >= _SPLIT_WEIGHTS:
            return _split_product(x, kernel, bias)
    y = autograd.large_empty((x.shape[0], kernel.shape[1]), x, kernel, bias)
    if y is None:
        return x @ kernel if bias is None else torch.addmm(bias, x, kernel)
    return y.addmm_(x, kernel, beta=0) if bias is None else y.copy_(bias).addmm_(x, kernel)


def _split_product(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    """Each thread multiplies by a part of `kernel` that lies together in memory."""
    (rows, inputs), is_transposed = x.shape, not kernel.is_contiguous()
    size = kernel.shape[is_transposed]
    parts = next(n for n in range(torch.get_num_threads(), 0, -1) if size % n == 0)
    if is_transposed:
        y = torch.bmm(x.expand(parts, rows, inputs), kernel.T.reshape(parts, -1, inputs).mT)
        y = y.transpose(0, 1).reshape(rows, size)
    else:
        x = x.reshape(rows, parts, size // parts).transpose(0, 1)
        y = torch.bmm(x, kernel.view(parts, size // parts, -1)).sum(0)
    return y if bias is None else y.add_(bias)


def round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.float()
    scales = x.abs().amax(-1, True).add_(keras.config.epsilon()).reciprocal_().mul_(127)
    return (x * scales).round_().to(torch.int8), scales


def int8_product(rows: Tensor, codes: Tensor, transposed: bool) -> Tensor:
    if not rows.is_cpu:
        return PORTABLE["int8_product"](rows, codes, transposed)
    if _HAS_VNNI:  # Without those instructions, this multiplies in a plain loop.
        return torch._int_mm(rows, codes.T if transposed else codes)
    packed = _packed(codes, transposed) if in_generation() else None
    if packed is None:
        return rows.float() @ (codes.T if transposed else codes).float()
    # FBGEMM adds pairs of products in 16 bits, which is exact only for inputs from 0 to 127. It
    # clips negative ones to 0. So the two signs are multiplied as separate rows.
    multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
    positive, negative = multiply(_with_both_signs(None, rows), 1.0, 0, packed).unbind()
    return positive - negative


@once_per_step
def _with_both_signs(_: None, rows: Tensor) -> Tensor:
    return torch.stack([rows, -rows]).float()


@once_per_call
def _packed(codes: Tensor, transposed: bool) -> Any:
    """`codes` in FBGEMM's layout, or None if there is none. It is kept until they change."""
    is_chosen = _HAS_FBGEMM and torch.backends.quantized.engine in ("x86", "fbgemm")
    if not is_chosen or codes.is_inference() or not autograd.is_plain_on_cpu(codes):
        return None
    storage, matrix = codes.untyped_storage(), codes if transposed else codes.T
    state = codes._version, matrix.data_ptr(), matrix.shape, matrix.stride()
    if storage not in _PACKED or _PACKED[storage][0] != state:
        with warnings.catch_warnings():  # It is deprecated, but has no successor as quick.
            warnings.filterwarnings("ignore", ".*quantized tensor creation functions")
            matrix = torch._make_per_tensor_quantized_tensor(matrix.contiguous(), 1.0, 0)
        _PACKED[storage] = state, torch.ops.quantized.linear_prepack(matrix, None)
    return _PACKED[storage][1]
