"""The exported graphs of `export_generator`. Needs the TensorFlow backend."""

import inspect
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_pe.backend import Tensor
from keras_pe.generation.loop import Request
from keras_pe.layers.attention.cache import DecodingCache, KeyValueCache, Pair
from keras_pe.layers.masks import first_given


def write_saved_model(model: keras.Model, path: Path, num_beams: int, early_stopping: bool) -> None:
    module = tf.Module()
    module.weights = [weight.value for weight in model.weights]
    module.generate = _generate_function(model, num_beams=num_beams, early_stopping=early_stopping)
    module.generate_greedy = _generate_function(model)
    signatures = {
        "serving_default": module.generate,
        "generate": module.generate,
        "generate_greedy": module.generate_greedy,
    }
    tf.saved_model.save(module, str(path), signatures)


def _generate_function(model: keras.Model, **options: Any) -> Callable[..., Any]:
    loop, a = model.generator.loop(return_scores=True, **options), model.architecture
    specs, restore = _input_specs(model)
    signature = [*specs, tf.TensorSpec((), tf.int32, "max_new_tokens")]

    def generate(*arguments: Tensor) -> dict[str, Tensor]:
        *inputs, max_new_tokens = arguments
        tf.debugging.assert_positive(max_new_tokens, "`max_new_tokens` must be at least 1.")
        batch = tf.shape(inputs[0])[0]
        source: tuple[Any, ...] = ()
        if loop.encode is not None:
            source, prompt = (restore(inputs), None), _start(model, batch)
        else:
            prompt = inputs[0], ops.not_equal(inputs[0], first_given(a.pad_token_id, -1))
        limits, draws = tf.fill([batch], max_new_tokens), tf.zeros((batch, max_new_tokens))
        request = Request(*prompt, None, source, limits, draws, loop.options.settings())
        tokens, scores, failed = loop.run(request)
        failed = failed | ~ops.any(prompt[1], axis=1)
        message = "A prompt is empty, or a token id or a position is outside the model's tables."
        tf.debugging.Assert(~ops.any(failed), [message])
        width = ops.max(ops.sum(ops.cast(tokens[:, 0] >= 0, "int32"), axis=1), initial=0)
        best, filler = tokens[:, 0, :width], model.generator.filler(loop.options)
        return {"token_ids": ops.where(best < 0, filler, best), "scores": scores[:, 0]}

    return _graph(generate, signature)


class _AppendingCache(KeyValueCache):
    """A cache that grows by one slot in each step, so that the caller needs no limit."""

    def update(self, keys: Tensor, values: Tensor) -> Pair:
        parts = zip(self.pair, (keys, values), strict=True)
        self.pair = tuple(ops.concatenate(part, axis=2) for part in parts)
        return self.pair


def write_onnx(model: keras.Model, path: Path) -> None:
    import tf2onnx

    a, decoder = model.architecture, model.decoder
    attention = decoder.blocks[0]._self_attention_layer
    sizes = decoder.num_layers, 2, None, attention.num_key_value_heads, None, attention.key_dim
    source_specs, restore = _input_specs(model)

    def stacked(caches: Iterable[KeyValueCache]) -> Tensor:
        return ops.cast(ops.stack([ops.stack(cache.pair) for cache in caches]), "float32")

    def unstacked(cache: Tensor) -> list[Any]:
        cache = ops.cast(cache, model.compute_dtype)
        return [(cache[layer, 0], cache[layer, 1]) for layer in range(decoder.num_layers)]

    def encoder(*inputs: Tensor) -> dict[str, Tensor]:
        # A first step computes the cross-attention keys; the rest of it is pruned away.
        start, real = _start(model, tf.shape(inputs[0])[0])
        encoded, mask = model.encode(restore(inputs))
        mask = ops.ones_like(encoded[..., 0], "bool") if mask is None else mask
        zeros = start * 0
        cache = DecodingCache(zeros, zeros, zeros, zeros, visible=real[:, None])
        model.decode(start, cache, encoded, mask)
        return {"source_cache": stacked(source for _, source in cache.layers), "source_mask": mask}

    def decoder_step(
        token_ids: Tensor, cache: Tensor, source_cache: Tensor, source_mask: Tensor
    ) -> dict[str, Tensor]:
        slots = tf.range(tf.shape(cache)[4] + 1)[None]
        pairs = zip(unstacked(cache), unstacked(source_cache), strict=True)
        step = DecodingCache(
            positions=slots[:, -1:],
            key_positions=slots,
            order=slots[:, -1:],
            key_order=slots,
            visible=slots[:, None] >= 0,
            layers=[(_AppendingCache(own, 0), KeyValueCache(source)) for own, source in pairs],
        )
        unused = ops.zeros((1, 1, a.hidden_dim))
        logits = model.logits(model.decode(token_ids, step, unused, source_mask))
        new_cache = stacked(own for own, _ in step.layers)
        return {"logits": ops.cast(logits[:, 0], "float32"), "new_cache": new_cache}

    step_specs = [
        tf.TensorSpec((None, 1), tf.int32, "token_ids"),
        tf.TensorSpec(sizes, tf.float32, "cache"),
        tf.TensorSpec(sizes, tf.float32, "source_cache"),
        tf.TensorSpec((None, None), tf.bool, "source_mask"),
    ]
    for name, function, specs in (
        ("encoder", encoder, source_specs),
        ("decoder_step", decoder_step, step_specs),
    ):
        file = str(path / f"{name}.onnx")
        tf2onnx.convert.from_function(_graph(function, specs), specs, opset=18, output_path=file)


def _input_specs(model: keras.Model) -> tuple[list[tf.TensorSpec], Callable[..., Any]]:
    """The flat inputs of an exported graph, and the function that gives them their structure."""
    if not isinstance(model.input, dict) or "encoder_inputs" not in model.input:
        return [tf.TensorSpec((None, None), tf.int32, "token_ids")], lambda inputs: inputs[0]
    like = model.input["encoder_inputs"]
    specs = [tf.TensorSpec(x.shape, x.dtype, x.name) for x in keras.tree.flatten(like)]
    return specs, lambda inputs: keras.tree.pack_sequence_as(like, list(inputs))


def _graph(function: Callable[..., Any], specs: list[tf.TensorSpec]) -> Callable[..., Any]:
    """A `tf.function` whose parameters have the names of `specs`."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(spec.name, kind) for spec in specs])
    function.__signature__ = signature  # type: ignore[attr-defined]
    return tf.function(function, input_signature=specs, autograph=False)


def _start(model: keras.Model, batch: Tensor) -> tuple[Tensor, Tensor]:
    return tf.fill((batch, 1), model.architecture.start_token_id), tf.fill((batch, 1), True)
