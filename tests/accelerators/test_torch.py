"""torch's CUDA paths, run on CPU and `meta` tensors with the probes of the hardware faked."""

import keras
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from keras_pe import backend, layers
from keras_pe.backend import torch_autograd
from keras_pe.keras_compat.masks import get_mask, set_mask
from keras_pe.layers.attention import kernel
from tests.accelerators.sweep import attention, cases, inputs
from tests.helpers import BACKEND, array, built, close, differ, gradients, normal, randomize

pytestmark = pytest.mark.skipif(BACKEND != "torch", reason="these paths are torch's")


def pretend_cuda(monkeypatch):
    """Returns the masks that the kernel is given. It refuses what the efficient kernel does."""
    masks, run = [], torch.nn.functional.scaled_dot_product_attention

    def strict(queries, keys, values, mask, rate, causal, scale):
        assert queries.shape[1::2] == keys.shape[1::2] == values.shape[1::2]
        assert queries.shape[3] % 8 == 0
        assert mask is None or (not causal and mask.stride(3) == 1)
        assert mask is None or mask.dtype in (torch.bool, queries.dtype)
        masks.append(mask)
        if queries.is_meta:  # There torch would take the kernel that stores all scores.
            return queries + (keys + values).sum(2, keepdim=True)
        return run(queries, keys, values, mask, rate, causal, scale=scale)

    monkeypatch.setattr(torch_autograd, "is_on_cuda", lambda _: True)
    monkeypatch.setattr(torch_autograd, "is_plain_on_cpu", lambda *_: False)
    monkeypatch.setattr(backend, "on_cpu", lambda _: False)
    monkeypatch.setattr(torch.backends.cuda, "can_use_efficient_attention", lambda _: True)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", strict)
    return masks


def in_small_blocks(monkeypatch):
    monkeypatch.setattr(kernel, "ACCELERATOR_KEPT", 1)
    monkeypatch.setattr(kernel, "ACCELERATOR_BLOCK", 2**15)


@pytest.mark.parametrize("options", [options for options, _ in cases(18, seed=0)], ids=str)
def test_the_kernels_equal_plain_products(monkeypatch, options):
    options = {**options, "dropout": 0.0, "dtype": "float32"}
    (x, *masks), weights = inputs(131), torch.tensor(normal(3, 131, 16, seed=1))

    def results(**more):
        layer, call = attention(**options, **more)
        randomize(layer, scale=0.1)
        return gradients(layer, lambda x: (call(x, *masks) + weights).sin().sum(), x)

    expected = results(flash_attention=False)
    given = pretend_cuda(monkeypatch)
    in_small_blocks(monkeypatch)
    for actual, right in zip(results(), expected, strict=True):
        close(actual, right, 2e-3)
    assert bool(given) == (options["scheme"] not in ("shaw", "cope"))


def stored_bytes(options, batch, length):
    """What a forward pass on `meta` tensors keeps for the backward pass, and its largest tensor."""
    stored, sizes = {}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if torch.is_tensor(result) else 0)
            return result

    def keep(x):
        stored[x.untyped_storage()._cdata] = x.untyped_storage()
        return x

    _, call = attention(**options)
    with keras.device("meta"), Watch(), torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        x = torch.empty(batch, length, 16, device="meta", requires_grad=True)
        call(x, x[..., 0] > 0, x[..., 0].int())
    return sum(storage.nbytes() for storage in stored.values()), max(sizes)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_memory_is_linear(monkeypatch, device):
    if device == "cuda":
        pretend_cuda(monkeypatch)
        monkeypatch.setattr(backend.torch_random, "_next_seed", lambda _: 0)
    for options, length in cases(11 if device == "cuda" else 3, seed=1):
        stored, largest = stored_bytes(options, 2, length // 2)
        per_pair = {"shaw": options["head_dim"], "fire": 32}.get(options["scheme"], 1)
        assert largest <= 2**26 * 1.2 * per_pair, options
        assert stored < 2 * length // 2 * (2000 + 200 * options["head_dim"]), options


def test_no_length_keeps_much_more_than_a_longer_one():
    options = {"heads": 8, "shared": 8, "head_dim": 64, "dropout": 0.1}
    stored = [stored_bytes(options, 8, length)[0] for length in (512, 520, 1024, 2048, 2056)]
    assert max(stored) < 2**28 and 1 <= stored[-1] / stored[-2] < 1.1


@pytest.mark.parametrize("scheme", [None, "relative"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_kernels_dropout_follows_the_seed_in_both_passes(monkeypatch, scheme, checkpointed):
    given = pretend_cuda(monkeypatch)
    in_small_blocks(monkeypatch)
    layer = layers.MultiHeadAttention(4, 8, dropout=0.5, use_bias=False, position=scheme, seed=3)
    x, real, _ = map(torch.tensor, inputs(131))
    built(layer, x.shape, x.shape)
    values, start = x.flip(1).requires_grad_(), array(layer.seed_generator.state).copy()

    def forward(values):
        return layer(x, values, x, value_mask=real, use_causal_mask=True, training=True)

    first, second = forward(values), forward(values)
    differ(first, second)
    layer.seed_generator.state.assign(start)
    torch.manual_seed(1)
    again = (backend.checkpoint if checkpointed else lambda f, x: f(x))(forward, values)
    close(again, first, 0)
    # Attention is linear in its values, so this holds only if both passes drop the same weights.
    [gradient] = torch.autograd.grad(again.square().sum(), values)
    close((gradient * values).sum(), 2 * first.square().sum(), 1e-4)
    assert given and (scheme is None) == (given[0] is None)


def test_dropout_with_a_bias_takes_the_same_kernel_without_gradients(monkeypatch):
    pretend_cuda(monkeypatch)
    offers_cudnn = []

    def kernel(queries, *_, **__):
        offers_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        return queries

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", kernel)
    layer, x = layers.MultiHeadAttention(2, 8, dropout=0.5, position="relative"), normal(1, 9, 16)
    built(layer, x.shape, x.shape)
    for with_gradients in (False, True):
        with torch.set_grad_enabled(with_gradients):
            layer(x, x, training=True)
    assert offers_cudnn == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_a_training_call_reads_nothing_back_after_the_first(monkeypatch):
    pretend_cuda(monkeypatch)
    block = built(layers.TransformerDecoder(16, 2, dropout=0.1), (3, 71, 16))
    x, real, _ = map(torch.tensor, inputs(71))
    first = block(x, decoder_padding_mask=real, training=True)
    for name in ("tolist", "numpy", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("It read a tensor."))
    second = block(x, decoder_padding_mask=real, training=True)
    monkeypatch.undo()
    differ(first, second)


def test_the_switch_of_keras_rules_out_the_kernels(monkeypatch):
    given, (_, call) = pretend_cuda(monkeypatch), attention()
    keras.config.disable_flash_attention()
    try:
        plain = call(*inputs(71))
    finally:
        keras.config.enable_flash_attention()
    assert not given
    close(call(*inputs(71)), plain)
    assert given


@pytest.mark.parametrize("kind", [layers.TransformerEncoder, layers.TransformerDecoder])
def test_a_cpu_tensor_is_moved_with_its_mask(kind):
    x = set_mask(torch.ones(2, 5, 8), torch.tensor(np.tri(2, 5, 2, bool)))
    with keras.device("meta"):
        outputs = kind(16, 2, position="rotary")(x, positions=torch.arange(5))
    assert outputs.is_meta and get_mask(outputs).is_meta
