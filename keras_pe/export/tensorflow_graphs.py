"""The exported graphs of `export_generator`. Needs the TensorFlow backend."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_pe.backend import Tensor
from keras_pe.generation.loop import Request
from keras_pe.layers.attention.cache import DecodingCache, Pair

_IDS = tf.TensorSpec((None, None), tf.int32, "token_ids")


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
    filler = (a.end_token_id or 0) if a.pad_token_id is None else a.pad_token_id
    signature = [_IDS, tf.TensorSpec((), tf.int32, "max_new_tokens")]

    @tf.function(input_signature=signature, autograph=False)
    def generate(token_ids: Tensor, max_new_tokens: Tensor) -> dict[str, Tensor]:
        tf.debugging.assert_positive(max_new_tokens, "`max_new_tokens` must be at least 1.")
        prompt, batch = (token_ids, _real(model, token_ids)), tf.shape(token_ids)[0]
        source: tuple[Tensor, ...] = ()
        if loop.encode is not None:
            source, prompt = prompt, _start(model, batch)
        limits, draws = tf.fill([batch], max_new_tokens), tf.zeros((batch, max_new_tokens))
        tokens, scores, failed = loop.run(Request(*prompt, source, limits, draws))
        failed = failed | ~ops.any(prompt[1], axis=1)
        message = "A prompt is empty, or a token id or a position is outside the model's tables."
        tf.debugging.Assert(~ops.any(failed), [message])
        width = ops.max(ops.sum(ops.cast(tokens[:, 0] >= 0, "int32"), axis=1), initial=0)
        best = tokens[:, 0, :width]
        return {"token_ids": ops.where(best < 0, filler, best), "scores": scores[:, 0]}

    return generate


def write_onnx(model: keras.Model, path: Path) -> None:
    import tf2onnx

    a, decoder = model.architecture, model.decoder
    heads, head_dim = a.num_key_value_heads or a.num_heads, a.hidden_dim // a.num_heads

    def cache_spec(name: str) -> tf.TensorSpec:
        return tf.TensorSpec((a.num_layers, 2, None, heads, None, head_dim), tf.float32, name)

    def stacked(pairs: list[Any]) -> Tensor:
        return ops.cast(ops.stack([ops.stack(pair) for pair in pairs]), "float32")

    def unstacked(cache: Tensor) -> list[Any]:
        cache = ops.cast(cache, model.compute_dtype)
        return [(cache[layer, 0], cache[layer, 1]) for layer in range(a.num_layers)]

    def appended(stored: Pair, new: Pair) -> tuple[Pair, Pair]:
        keys, values = (ops.concatenate(parts, axis=2) for parts in zip(stored, new, strict=True))
        return (keys, values), (keys, values)

    def encoder(token_ids: Tensor) -> dict[str, Tensor]:
        # A first step computes the cross-attention keys; the rest of it is pruned away.
        mask, (start, real) = _real(model, token_ids), _start(model, tf.shape(token_ids)[0])
        cache = DecodingCache(start * 0, start * 0, visible=real[:, None])
        decoder.decode(start, cache, model.encoder(token_ids, mask), mask)
        return {"source_cache": stacked(cache.source_pairs), "source_mask": mask}

    def decoder_step(
        token_ids: Tensor, cache: Tensor, source_cache: Tensor, source_mask: Tensor
    ) -> dict[str, Tensor]:
        slots = tf.range(tf.shape(cache)[4] + 1)[None]
        step = DecodingCache(
            slots[:, -1:],
            slots,
            visible=slots[:, None] >= 0,
            own_pairs=unstacked(cache),
            source_pairs=unstacked(source_cache),
            join=appended,
        )
        unused = ops.zeros((1, 1, a.hidden_dim))
        logits = decoder.logits(decoder.decode(token_ids, step, unused, source_mask))
        return {"logits": ops.cast(logits[:, 0], "float32"), "new_cache": stacked(step.own_pairs)}

    step_inputs = [
        tf.TensorSpec((None, 1), tf.int32, "token_ids"),
        cache_spec("cache"),
        cache_spec("source_cache"),
        tf.TensorSpec((None, None), tf.bool, "source_mask"),
    ]
    for function, inputs in ((encoder, [_IDS]), (decoder_step, step_inputs)):
        graph = tf.function(function, input_signature=inputs, autograph=False)
        file = str(path / f"{function.__name__}.onnx")
        tf2onnx.convert.from_function(graph, inputs, opset=18, output_path=file)


def _real(model: keras.Model, token_ids: Tensor) -> Tensor:
    pad = model.architecture.pad_token_id
    return ops.ones_like(token_ids, "bool") if pad is None else ops.not_equal(token_ids, pad)


def _start(model: keras.Model, batch: Tensor) -> tuple[Tensor, Tensor]:
    return tf.fill((batch, 1), model.architecture.start_token_id), tf.fill((batch, 1), True)
