from typing import Any

from keras_pe.backend import Tensor
from keras_pe.keras_compat.masks import get_mask
from keras_pe.layers.attention.layer import MultiHeadAttention
from keras_pe.layers.base import register


@register
class CachedMultiHeadAttention(MultiHeadAttention):
    """`MultiHeadAttention` with the call arguments of KerasHub's cached layer.

    Call arguments:
        query: `(batch, queries, width)`.
        value: `(batch, keys, width)`. With a cache, the new tokens.
        key: `(batch, keys, width)`. Default: `value`.
        attention_mask: `(batch, queries, keys)`. With a cache, the keys are its slots.
        cache: `(batch, 2, slots, key_value_heads, key_dim)`, zeros at first.
        cache_update_index: The slot of the first new token. None reads the cache as it is.
        **kwargs: The others are those of `MultiHeadAttention`.

    Returns:
        The outputs; then, if asked, the weights; then the cache, if one was passed.

    Example:

    >>> attention = pe.layers.CachedMultiHeadAttention(2, 8, position="rotary")
    >>> x, cache = np.ones((1, 3, 16)), np.zeros((1, 2, 10, 2, 8))
    >>> outputs, cache = attention(x, x, cache=cache, cache_update_index=0, use_causal_mask=True)
    >>> tuple(outputs.shape)
    (1, 3, 16)
    """

    def call(  # type: ignore[override]
        self,
        query: Tensor,
        value: Tensor,
        key: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: Tensor | None = None,
        cache_update_index: int | Tensor | None = None,
        return_attention_scores: bool = False,
        training: bool | None = None,
        *,
        use_causal_mask: bool = False,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        attention_bias: Tensor | None = None,
    ) -> Any:
        given = {
            "padding": (get_mask(value), get_mask(key)),
            "attention_mask": attention_mask,
            "causal": use_causal_mask,
            "positions": positions,
            "segment_ids": segment_ids,
            "bias": attention_bias,
        }
        outputs = self._run(
            query, value, key, given, return_attention_scores, training, cache, cache_update_index
        )
        return outputs[0] if len(outputs) == 1 else outputs
