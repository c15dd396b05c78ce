"""Single layers. Both packages have the same classes, so both sides run the same code."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np
from keras import ops

import keras_pe as pe
from benchmarks.cases import OURS
from benchmarks.work import tools
from benchmarks.work.hub import inference_dropout
from benchmarks.worker import Job


def layers_of(side: str) -> Any:
    return pe.layers if side == OURS else tools.peer("keras_hub").layers


def block(side: str, p: SimpleNamespace) -> Job:
    batch, scheme = max(p.tokens // p.length, 1), getattr(p, "scheme", "none")
    shape, real = (batch, p.length, p.width), tools.real_tokens(batch, p.length)
    options: dict[str, Any] = {"dropout": tools.DROPOUT, "normalize_first": True}
    if side != OURS and p.mode == "infer":
        options["dropout"] = inference_dropout(p.fused)
    holder = keras.layers.Layer()
    holder.add_positions = None
    if scheme in ("sine", "learned"):
        holder.add_positions = pe.layers.AddPositions(scheme, max_length=p.length)
        holder.add_positions.build(shape)
    elif scheme != "none":
        options["position"] = scheme
    name, mask_name = {
        "encoder": ("TransformerEncoder", "padding_mask"),
        "decoder": ("TransformerDecoder", "decoder_padding_mask"),
    }[p.kind]
    holder.block = getattr(layers_of(side), name)(p.inner, p.heads, **options)
    holder.block.build(shape)
    tools.randomize(holder)

    def forward(x: Any, mask: Any, training: bool = False) -> Any:
        x = x if holder.add_positions is None else holder.add_positions(x, mask=mask)
        return holder.block(x, **{mask_name: mask}, training=training)

    def loss(training: bool, x: Any, mask: Any, direction: Any) -> Any:
        return ops.sum(forward(x, mask, training) * direction)

    inputs = [ops.convert_to_tensor(value) for value in (tools.normal(*shape), real)]
    if p.mode == "infer":
        run = tools.compiled(forward, holder.variables, p.xla)
        return Job(partial(run, *inputs), lambda outputs: [outputs[real]])

    def check(_: Any) -> list[np.ndarray]:
        # Rounding decides on which side of ReLU's kink a unit falls, and so its whole gradient.
        holder.block._feedforward_intermediate_dense.activation = keras.activations.softplus
        first, *rest = tools.gradient(partial(loss, False), holder, p.xla)(*inputs)
        # Joined, since the gradient of the keys' bias is zero but for rounding.
        return [first, np.concatenate([gradient.ravel() for gradient in rest])]

    def note(gradients: list[np.ndarray]) -> str:
        if not all(np.isfinite(gradient).all() for gradient in gradients):
            raise ValueError("The gradients are not finite.")
        return ""

    inputs.append(ops.convert_to_tensor(tools.normal(*shape, seed=1) * real[..., None]))
    return Job(partial(tools.gradient(partial(loss, True), holder, p.xla), *inputs), check, note)


def position(side: str, p: SimpleNamespace) -> Job:
    layers, x = layers_of(side), tools.normal(p.batch, p.length, p.width)
    if p.layer == "token":
        layer = layers.TokenAndPositionEmbedding(8000, p.length, p.width)
        x = np.random.default_rng(0).integers(0, 8000, x.shape[:2], "int32")
    elif p.layer == "rotary":
        layer, x = layers.RotaryEmbedding(), x.reshape(p.batch, p.length, p.heads, -1)
    elif p.layer == "alibi":
        layer, x = layers.AlibiBias(), tools.normal(p.batch, p.heads, p.length, p.length)
    elif p.layer == "learned":
        layer = layers.PositionEmbedding(p.length)
    else:
        layer = layers.SinePositionEncoding()
    layer(keras.Input(batch_shape=x.shape, dtype=x.dtype.name))
    function = (lambda x: x + layer(x)) if p.layer in ("sine", "learned") else (lambda x: layer(x))
    run = tools.compiled(function, tools.randomize(layer).variables, p.xla)
    return Job(partial(run, ops.convert_to_tensor(x)), lambda outputs: [outputs])
