"""The reference models, built from KerasHub's layers and holding a keras_pe model's weights."""

from typing import Any

import keras
from keras import ops

import keras_pe as pe
from benchmarks.work import tools
from benchmarks.worker import UnsupportedError

_PLAIN = {
    "tie_output": True,
    "normalize_first": True,
    "normalization": "layer",
    "gated": False,
    "use_bias": True,
    "sliding_window": None,
    "head_dim": None,
    "query_key_norm": False,
    "attention_scale": None,
    "attention_soft_cap": None,
    "embedding_scale": None,
    "embedding_norm": False,
    "num_token_types": None,
}


def require_plain(model: Any) -> None:
    """Refuses the options that the conversions for the peers do not cover."""
    for name, value in _PLAIN.items():
        if getattr(model.architecture, name) != value:
            raise UnsupportedError(f"only models with {name}={value} are converted")
    if model.architecture.num_key_value_heads != model.architecture.num_heads:
        raise UnsupportedError("only models without grouped heads are converted")
    if getattr(model, "source_vocabulary_size", None):
        raise UnsupportedError("only models with one vocabulary are converted")


def inference_dropout(fused: bool) -> float:
    """Keras's attention uses `ops.dot_product_attention` only if its dropout rate is zero."""
    return 0.0 if fused else tools.DROPOUT


def _copy(layer: keras.layers.Layer, original: keras.layers.Layer, *shapes: Any) -> Any:
    layer.build(*shapes)
    layer.set_weights(original.get_weights())
    return layer


class Stack:
    """An encoder or a decoder."""

    def __init__(self, ours: Any, a: Any, embedding: Any, dropout: float, cross: bool) -> None:
        hub, shape = tools.peer("keras_hub").layers, (None, None, a.hidden_dim)
        self.embedding, self.causal, self.position = embedding, ours.causal, None
        if isinstance(ours.position, pe.layers.SinePositionEncoding):
            self.position = hub.SinePositionEncoding(ours.position.max_wavelength)
        elif isinstance(ours.position, pe.layers.PositionEmbedding):
            self.position = _copy(hub.PositionEmbedding(ours.max_length), ours.position, shape)
        elif ours.position is not None:
            raise UnsupportedError(f"KerasHub's blocks cannot use {type(ours.position).__name__}")
        self.dropout = keras.layers.Dropout(dropout)
        cls = hub.TransformerDecoder if ours.causal else hub.TransformerEncoder
        options = (a.intermediate_dim, a.num_heads, dropout, a.activation, a.layer_norm_epsilon)
        self.blocks = [
            _copy(cls(*options, normalize_first=True), block, *[shape] * (1 + cross))
            for block in ours.blocks
        ]
        norm = keras.layers.LayerNormalization(epsilon=a.layer_norm_epsilon)
        self.norm = _copy(norm, ours.norm, shape)

    def embed(self, ids: Any, start: Any = 0) -> Any:
        x = self.embedding(ids) * self.embedding.output_dim**0.5
        return x if self.position is None else x + self.position(x, start_index=start)

    def __call__(self, ids: Any, **cross: Any) -> Any:
        x = self.dropout(self.embed(ids))
        # A causal block needs no mask for padding on the right.
        mask = {} if self.causal else {"padding_mask": ops.not_equal(ids, tools.PAD)}
        for block in self.blocks:
            x = block(x, **mask, **cross)
        return self.norm(x)


class Twin:
    """KerasHub's version of a reference model. `model` is the functional model."""

    def __init__(self, ours: Any, dropout: float) -> None:
        require_plain(ours)
        a = self.architecture = ours.architecture
        encoder, decoder = getattr(ours, "encoder", None), getattr(ours, "decoder", None)
        table = keras.layers.ReversibleEmbedding(a.vocabulary_size, a.hidden_dim)
        self.embedding = _copy(table, ours.embedding, None)
        self.encoder = encoder and Stack(encoder, a, table, dropout, False)
        self.decoder = decoder and Stack(decoder, a, table, dropout, encoder is not None)
        inputs = ids = keras.Input((None,), dtype="int32")
        if decoder is None:
            head = keras.layers.Dense(ours.num_classes)
            _copy(head, ours.get_layer("head"), (None, a.hidden_dim))
            pool = keras.layers.GlobalAveragePooling1D()
            outputs = head(pool(self.encoder(ids), mask=ops.not_equal(ids, tools.PAD)))
        else:
            cross = {}
            if encoder is not None:
                source = keras.Input((None,), dtype="int32")
                inputs, cross = (source, ids), self.encode(source)
            outputs = table(self.decoder(ids, **cross), reverse=True)
        self.model = keras.Model(inputs, outputs)

    def encode(self, source: Any) -> dict[str, Any]:
        mask = ops.not_equal(source, tools.PAD)
        return {"encoder_sequence": self.encoder(source), "encoder_padding_mask": mask}


def token_loss(smoothing: float) -> Any:
    """Cross-entropy over the real labels. Keras's own smooths only one-hot labels, at more cost."""

    def loss(labels: Any, logits: Any) -> Any:
        labels, log_probs = ops.cast(labels, "int32"), ops.log_softmax(logits)
        chosen = ops.take_along_axis(log_probs, labels[..., None], axis=-1)[..., 0]
        if smoothing:
            chosen = (1 - smoothing) * chosen + smoothing * ops.mean(log_probs, axis=-1)
        real = ops.cast(ops.not_equal(labels, tools.PAD), "float32")
        return -ops.sum(chosen * real) / ops.sum(real)

    return loss
