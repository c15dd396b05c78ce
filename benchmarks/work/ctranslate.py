"""A `Seq2SeqTransformer` as a CTranslate2 model, in float32."""

import os
import tempfile
from typing import Any

import keras
import numpy as np

import keras_pe as pe
from benchmarks.work import tools
from benchmarks.work.hub import require_plain
from benchmarks.worker import UnsupportedError

_ACTIVATIONS = {"relu": "RELU", "gelu": "GELU", "silu": "SWISH"}
_POSITIONS = 2048
CORES = len(os.sched_getaffinity(0))


class Search:
    """Decodes batches of sources. With `parallel`, each core takes batches of its own."""

    def __init__(self, model: Any, beams: int, end: int | None, parallel: bool = False) -> None:
        ct2, across = tools.peer("ctranslate2"), CORES if parallel else 1
        threads = {"inter_threads": across, "intra_threads": CORES // across}
        with tempfile.TemporaryDirectory() as folder:
            _spec(ct2.specs, model).save(folder)
            self._translator = ct2.Translator(folder, compute_type="float32", **threads)
        self._options = {
            "beam_size": beams,
            "disable_unk": True,  # The pad id stands in for the unknown token.
            "end_token": str(tools.PAD if end is None else end),
            "min_decoding_length": 0,
            "asynchronous": True,
        }

    def __call__(self, batches: list[tuple[Any, list[int]]]) -> list[list[int]]:
        """The new tokens of every row, from batches of sources and their limits."""
        pending = []
        for sources, limits in batches:
            words = [[str(token) for token in source] for source in sources]
            results = self._translator.translate_batch(
                words, max_decoding_length=max(limits), **self._options
            )
            pending += zip(results, limits, strict=True)
        return [list(map(int, job.result().hypotheses[0][:limit])) for job, limit in pending]


def _spec(specs: Any, model: Any) -> Any:
    require_plain(model)
    a = model.architecture
    activation = keras.activations.serialize(keras.activations.get(a.activation))
    if str(activation) not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation} is not converted")
    common = {"pre_norm": True, "activation": getattr(specs.Activation, _ACTIVATIONS[activation])}
    encoder, decoder = (
        cls(stack.num_layers, a.num_heads, **common, **_rotary(stack.position))
        for cls, stack in (
            (specs.TransformerEncoderSpec, model.encoder),
            (specs.TransformerDecoderSpec, model.decoder),
        )
    )
    [table] = model.embedding.get_weights()
    encoder.embeddings[0].weight = decoder.embeddings.weight = decoder.projection.weight = table
    for theirs, ours in ((encoder, model.encoder), (decoder, model.decoder)):
        theirs.scale_embeddings = True  # By the root of the width.
        if hasattr(theirs, "position_encodings"):
            theirs.position_encodings.encodings = _position_table(ours, a.hidden_dim)
        _norm(theirs.layer_norm, ours.norm)
        for layer, block in zip(theirs.layer, ours.blocks, strict=True):
            _block(layer, block)
    spec = specs.TransformerSpec(encoder, decoder)
    spec.config.layer_norm_epsilon = a.layer_norm_epsilon
    spec.config.unk_token, spec.config.eos_token = str(tools.PAD), str(tools.END)
    spec.config.bos_token = spec.config.decoder_start_token = str(tools.START)
    vocabulary = [str(token) for token in range(a.vocabulary_size)]
    spec.register_source_vocabulary(vocabulary)
    spec.register_target_vocabulary(vocabulary)
    spec.validate()
    spec.optimize("float32")
    return spec


def _rotary(scheme: Any) -> dict[str, Any]:
    if not isinstance(scheme, pe.layers.RotaryEmbedding):
        return {}
    return {
        "rotary_dim": scheme.rotary_dim or 0,
        "rotary_interleave": scheme.pairing == "adjacent",
        "rotary_base": scheme.max_wavelength,
    }


def _position_table(stack: Any, width: int) -> np.ndarray:
    """Always given: by default CTranslate2 adds sines in another layout, even with rotary."""
    zeros = np.zeros((1, stack.max_length or _POSITIONS, width), "float32")
    if stack.position is None or isinstance(stack.position, pe.layers.RotaryEmbedding):
        return zeros[0]
    if stack.position.acts_in_attention:
        raise UnsupportedError(f"{type(stack.position).__name__} is not converted")
    return np.array(tools.to_numpy(stack.position(zeros))[0])


def _block(spec: Any, block: Any) -> None:
    # These attribute names are KerasHub's, and key the weight files.
    own = block._self_attention_layer
    _norm(spec.self_attention.layer_norm, block._self_attention_layer_norm)
    _linear(spec.self_attention.linear[0], own.query_dense, own.key_dense, own.value_dense)
    _linear(spec.self_attention.linear[1], own.output_dense)
    if hasattr(spec, "attention"):
        cross = block._cross_attention_layer
        _norm(spec.attention.layer_norm, block._cross_attention_layer_norm)
        _linear(spec.attention.linear[0], cross.query_dense)
        _linear(spec.attention.linear[1], cross.key_dense, cross.value_dense)
        _linear(spec.attention.linear[2], cross.output_dense)
    _norm(spec.ffn.layer_norm, block._feedforward_layer_norm)
    _linear(spec.ffn.linear_0, block._feedforward_intermediate_dense)
    _linear(spec.ffn.linear_1, block._feedforward_output_dense)


def _norm(spec: Any, layer: Any) -> None:
    spec.gamma, spec.beta = layer.get_weights()


def _linear(spec: Any, *layers: Any) -> None:
    weights = [layer.get_weights() for layer in layers]
    kernels = [kernel.reshape(-1, bias.size).T for kernel, bias in weights]
    spec.weight = np.ascontiguousarray(np.concatenate(kernels))
    spec.bias = np.concatenate([bias.ravel() for _, bias in weights])
