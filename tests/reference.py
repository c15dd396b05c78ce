"""A plain float64 Transformer, written from the papers one sequence and one head at a time.

It knows nothing of padding, batches or caches: it is given the real tokens of one sequence.
"""

import math

import numpy as np

from keras_pe import layers
from tests.helpers import array


def value(weight):
    return 0.0 if weight is None else array(weight).astype("float64")


def sine(positions, width, base=10000.0):
    channel = np.arange(width)
    angles = np.asarray(positions, "float64")[..., None] / base ** (channel // 2 * 2 / width)
    return np.where(channel % 2, np.cos(angles), np.sin(angles))


def rotary(x, positions, base=10000.0):
    """`x` is `(length, features)`. Feature i and its partner form one complex number."""
    half = x.shape[-1] // 2
    angles = np.outer(np.asarray(positions, "float64"), base ** (-np.arange(half) / half))
    turned = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angles)
    return np.concatenate([turned.real, turned.imag], -1)


def alibi_slopes(heads):
    if math.log2(heads).is_integer():
        return [2 ** (-8 * (head + 1) / heads) for head in range(heads)]
    fewer = 2 ** int(math.log2(heads))
    return alibi_slopes(fewer) + alibi_slopes(2 * fewer)[::2][: heads - fewer]


def t5_bucket(offset, bidirectional):
    buckets = 16 if bidirectional else 32
    first = buckets if bidirectional and offset > 0 else 0
    distance, exact = abs(offset) if bidirectional else max(-offset, 0), buckets // 2
    if distance < exact:
        return first + distance
    return first + min(
        exact + int(math.log2(distance / exact) / math.log2(128 / exact) * exact), buckets - 1
    )


def score_bias(scheme, head, heads, length):
    offsets = np.arange(length)[None] - np.arange(length)[:, None]
    if isinstance(scheme, layers.AlibiBias):
        return -alibi_slopes(heads)[head] * np.abs(offsets)
    if isinstance(scheme, layers.RelativePositionBias):
        return value(scheme.embeddings)[
            np.vectorize(t5_bucket)(offsets, scheme.bidirectional), head
        ]
    return 0.0


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def norm(layer, x):
    if hasattr(layer, "gamma"):
        x = x - x.mean(-1, keepdims=True)
        gain, shift = value(layer.gamma), value(layer.beta)
    else:
        gain, shift = value(layer.scale), 0.0
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + layer.epsilon) * gain + shift


def dense(layer, x):
    return np.tensordot(x, value(layer.kernel), 1) + value(layer.bias)


def attention(layer, x, source, allowed=True, scheme=None, bias=None):
    queries = dense(layer.query_dense, x)
    keys, values = dense(layer.key_dense, source), dense(layer.value_dense, source)
    heads, total = queries.shape[1], value(layer.output_dense.bias)
    for head in range(heads):
        group = head * keys.shape[1] // heads
        q, k = queries[:, head], keys[:, group]
        if isinstance(scheme, layers.RotaryEmbedding):
            q, k = rotary(q, range(len(x))), rotary(k, range(len(x)))
        scores = q @ k.T / math.sqrt(q.shape[1]) + score_bias(scheme, head, heads, len(x))
        scores = scores if bias is None else scores + bias[head]
        weights = np.exp(log_softmax(np.where(allowed, scores, -np.inf)))
        total = total + weights @ values[:, group] @ value(layer.output_dense.kernel)[head]
    return total


def block(layer, x, source=None, allowed=True, bias=None):
    def residual(x, norm_layer, function):
        if layer.normalize_first:
            return x + function(norm(norm_layer, x))
        return norm(norm_layer, x + function(x))

    def feed_forward(y):
        hidden = np.maximum(dense(layer._feedforward_intermediate_dense, y), 0)
        if layer.gated:
            hidden = hidden * dense(layer._feedforward_linear_dense, y)
        return dense(layer._feedforward_output_dense, hidden)

    behind = np.arange(len(x))[:, None] - np.arange(len(x))
    allowed = allowed & (np.abs(behind) < (layer.sliding_window or np.inf))
    if isinstance(layer, layers.TransformerDecoder):
        allowed = allowed & (behind >= 0)
    x = residual(
        np.asarray(x, "float64"),
        layer._self_attention_layer_norm,
        lambda y: attention(layer._self_attention_layer, y, y, allowed, layer.position, bias),
    )
    if source is not None:
        cross = layer._cross_attention_layer
        x = residual(x, layer._cross_attention_layer_norm, lambda y: attention(cross, y, source))
    return residual(x, layer._feedforward_layer_norm, feed_forward)


def stack(parts, embedding, ids, source=None):
    table = value(embedding.table.embeddings)
    x = table[list(ids)] * math.sqrt(table.shape[1])
    if isinstance(parts.position, layers.SinePositionEncoding):
        x = x + sine(range(len(x)), x.shape[1])
    if isinstance(parts.position, layers.PositionEmbedding):
        x = x + value(parts.position.position_embeddings)[: len(x)]
    for layer in parts.blocks:
        x = block(layer, x, source)
    return x if parts.norm is None else norm(parts.norm, x)


def logits(model, ids, source_ids=None):
    """Of a `CausalLM`, or with `source_ids` of a `Seq2SeqTransformer`."""
    source = (
        None if source_ids is None else stack(model.encoder, model.source_embedding, source_ids)
    )
    table = model.embedding.table
    kernel = value(table.embeddings).T if table.tie_weights else value(table.reverse_embeddings)
    return stack(model.decoder, model.embedding, ids, source) @ kernel


def score(model, prompt, tokens, source_ids=None):
    """The sum of the log-probabilities of `tokens` after `prompt`."""
    steps = log_softmax(logits(model, [*prompt, *tokens[:-1]], source_ids))[len(prompt) - 1 :]
    return steps[np.arange(len(tokens)), list(tokens)].sum()


def greedy(model, prompt, count, source_ids=None, end=2, adjust=lambda scores, ids: scores):
    ids = list(prompt)
    while len(ids) < len(prompt) + count and end not in ids[len(prompt) :]:
        scores = adjust(logits(model, ids, source_ids)[-1], ids)
        ids.append(1 + int(scores[1:].argmax()))  # Never the pad id.
    return ids[len(prompt) :]
