import inspect
from typing import Any

import keras
from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.attention.cache import DecodingCache
from keras_pe.layers.attention.layer import Attention, Cache
from keras_pe.layers.attention.mask import Pattern
from keras_pe.layers.attention.mask_builder import PatternBuilder, check_masks
from keras_pe.layers.attention.stacked_cache import StackedCache
from keras_pe.layers.base import register
from keras_pe.layers.blocks.block import TransformerBlock, check_sequence
from keras_pe.layers.masks import padding_of
from keras_pe.layers.ranges import Guard


@register
class TransformerDecoder(TransformerBlock):
    """One decoder block: causal self-attention, cross-attention, then a feed-forward network.

    It has cross-attention if its first call has an `encoder_sequence`. The constructor arguments
    are those of `TransformerBlock`. In masks, 1 means attend.

    A cache is a tensor `(batch, 2, slots, key_value_heads, head_dim)`, zeros at first. It
    remembers which of its tokens were padding, so a padding mask may cover the new tokens alone
    or the whole cache.

    Call arguments:
        decoder_sequence: `(batch, length, width)`.
        encoder_sequence: `(batch, source_length, source_width)`.
        decoder_padding_mask: `(batch, length)`. Replaces the mask that `decoder_sequence`
            carries, and is carried by the output.
        decoder_attention_mask: `(batch, queries, keys)`.
        encoder_padding_mask: `(batch, source_length)`.
        encoder_attention_mask: `(batch, queries, source_length)`.
        self_attention_cache: Keys and values of earlier tokens.
        self_attention_cache_update_index: The slot of the first new token. None writes nothing.
        cross_attention_cache: Keys and values of the source.
        cross_attention_cache_update_index: 0 to fill that cache, None to reuse it.
        use_causal_mask: Whether later tokens are hidden.
        training: Whether dropout is on.
        return_attention_scores: Whether to return the attention weights too.
        positions: As in `TransformerEncoder`. With a cache and a scheme that biases scores, it
            covers the whole cache.
        segment_ids: As in `TransformerEncoder`. With a cache, it covers the whole cache.
        encoder_segment_ids: `(batch, source_length)`. A token sees the source with its own id.
        attention_bias: `(batch, heads, queries, keys)`, added to the self-attention scores.
        mask: Filled in by Keras, as are `decoder_sequence_mask` and `encoder_sequence_mask`.

    Returns:
        `(batch, length, width)`; then the caches that were passed; then, if asked, the weights of
        self-attention and of cross-attention, each `(batch, heads, queries, keys)`.

    Example:

    >>> decoder = pe.layers.TransformerDecoder(intermediate_dim=64, num_heads=4)
    >>> outputs, cache = decoder(
    ...     np.ones((1, 3, 32)),
    ...     self_attention_cache=np.zeros((1, 2, 10, 4, 8)),
    ...     self_attention_cache_update_index=0,
    ... )
    >>> tuple(outputs.shape)
    (1, 3, 32)
    """

    _causal = True
    _padding_argument = ("decoder_padding_mask", 2)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        shapes = [kwargs.pop(f"{side}_sequence_shape", None) for side in ("decoder", "encoder")]
        super().__init__(*args, **kwargs)
        if shapes[0]:
            self.build(*shapes)

    __init__.__signature__ = inspect.signature(TransformerBlock.__init__)  # type: ignore[attr-defined]

    def build(
        self, decoder_sequence_shape: Shape, encoder_sequence_shape: Shape | None = None
    ) -> None:
        self._build_self_attention(decoder_sequence_shape, "decoder_sequence", "self_attention")
        self._source_width = None
        if encoder_sequence_shape:
            check_sequence("encoder_sequence", encoder_sequence_shape)
            self._source_width = encoder_sequence_shape[-1]
            self._cross_attention_layer = self._attention("cross_attention", encoder_sequence_shape)
            self._cross_attention_layer_norm = self._norm("cross_attention_layer_norm")
        self._build_feedforward_denses()
        self._feedforward_layer_norm = self._norm("feedforward_layer_norm")
        self._restore_quantization()

    def call(
        self,
        decoder_sequence: Tensor,
        encoder_sequence: Tensor | None = None,
        decoder_padding_mask: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_padding_mask: Tensor | None = None,
        encoder_attention_mask: Tensor | None = None,
        self_attention_cache: Tensor | None = None,
        self_attention_cache_update_index: int | Tensor | None = None,
        cross_attention_cache: Tensor | None = None,
        cross_attention_cache_update_index: int | Tensor | None = None,
        use_causal_mask: bool = True,
        training: bool | None = None,
        *,
        return_attention_scores: bool = False,
        positions: Tensor | None = None,
        segment_ids: Tensor | None = None,
        encoder_segment_ids: Tensor | None = None,
        attention_bias: Tensor | None = None,
        mask: Tensor | None = None,
        decoder_sequence_mask: Tensor | None = None,
        encoder_sequence_mask: Tensor | None = None,
    ) -> Any:
        self._check_source(encoder_sequence, self_attention_cache, cross_attention_cache)
        x, guard = self._prepare("decoder_sequence", decoder_sequence, self._width), Guard()
        cache = _open(
            "self",
            self_attention_cache,
            self_attention_cache_update_index,
            self._self_attention_layer,
            x,
            guard,
        )
        builder = PatternBuilder("decoder_", x, x, guard, cache)
        padding = padding_of(decoder_sequence, decoder_padding_mask, mask, decoder_sequence_mask)
        pattern = builder.within_sequence(
            builder.masked(padding, decoder_attention_mask),
            use_causal_mask,
            self.sliding_window,
            self.position,
            positions,
            segment_ids,
        )
        pattern = builder.biased(pattern, attention_bias, self.num_heads)
        x, weights = self._attend_to_self(x, pattern, cache, return_attention_scores, training)
        caches, scores = [cache], [weights]

        if self._source_width is not None:
            source = self._prepare("encoder_sequence", encoder_sequence, self._source_width)
            if cache is not None and segment_ids is not None:
                segment_ids = backend.take(segment_ids, cache.new_slots(x), axis=1)
            cache = _open(
                "cross",
                cross_attention_cache,
                cross_attention_cache_update_index,
                self._cross_attention_layer,
                source,
                guard,
            )
            builder = PatternBuilder("encoder_", x, source, guard, cache)
            padding = padding_of(encoder_sequence, encoder_padding_mask, encoder_sequence_mask)
            pattern = builder.masked(padding, encoder_attention_mask)
            pattern = builder.across_sequences(pattern, segment_ids, encoder_segment_ids)
            x, weights = self._attend_to_source(
                x, source, pattern, cache, return_attention_scores, training
            )
            caches, scores = [*caches, cache], [*scores, weights]

        outputs = [self._feed_forward(x, training)]
        outputs += [cache.tensor for cache in caches if cache is not None]
        outputs += scores if return_attention_scores else []
        return guard.apply(outputs[0]) if len(outputs) == 1 else tuple(map(guard.apply, outputs))

    def decode(
        self,
        x: Tensor,
        cache: DecodingCache,
        encoder_sequence: Tensor | None = None,
        encoder_padding_mask: Tensor | None = None,
    ) -> Tensor:
        """One step of `keras_pe.generation.Generator`, which supplies and manages `cache`."""
        self._check_source(encoder_sequence, None, None)
        x = ops.cast(x, self.compute_dtype)
        x, _ = self._attend_to_self(
            x, cache.pattern(self.sliding_window), cache.own(), False, False
        )
        if encoder_sequence is not None:
            pattern = cache.source_pattern(padding_of(encoder_sequence, encoder_padding_mask))
            source = ops.cast(encoder_sequence, x.dtype)
            x, _ = self._attend_to_source(x, source, pattern, cache.source(), False, False)
        return self._feed_forward(x, False)

    def _attend_to_source(
        self,
        x: Tensor,
        source: Tensor,
        pattern: Pattern,
        cache: Cache | None,
        return_weights: bool,
        training: bool | None,
    ) -> tuple[Tensor, Tensor | None]:
        def attention(y: Tensor) -> tuple[Tensor, Tensor | None]:
            layer = self._cross_attention_layer
            return layer.call(y, source, pattern, None, cache, return_weights, training)

        return self._residual(x, self._cross_attention_layer_norm, attention, training)

    def _check_source(self, source: Tensor | None, own_cache: Any, source_cache: Any) -> None:
        crosses = self._source_width is not None
        if crosses != (source is not None) or (source_cache is not None and not crosses):
            raise ValueError(
                f"This decoder was built {'with' if crosses else 'without'} cross-attention, so "
                + ("every call needs" if crosses else "no call takes a cross-attention cache or")
                + " an `encoder_sequence`. The first call decides which."
            )
        if crosses and (own_cache is None) != (source_cache is None):
            raise ValueError(
                "Pass both `self_attention_cache` and `cross_attention_cache`, or neither."
            )

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        if mask is None:
            return None
        # A mask that covers the whole cache says nothing about the output's own axis.
        lengths = (mask.shape[1], inputs.shape[1])
        differs = all(isinstance(n, int) for n in lengths) and lengths[0] != lengths[1]
        return None if differs else super().compute_mask(inputs, mask)

    def compute_output_shape(self, decoder_sequence_shape: Shape) -> Shape:
        return decoder_sequence_shape

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(_CALL_ARGUMENTS, args, strict=False)), **kwargs}
        x, caches, scores = given["decoder_sequence"], [], []
        sides = {"decoder_": "self_attention_cache", "encoder_": "cross_attention_cache"}
        self._check_source(given.get("encoder_sequence"), *map(given.get, sides.values()))
        for side, cache_name in sides.items():
            source, cache = given.get(side + "sequence"), given.get(cache_name)
            if source is not None:
                keys = source.shape[1] if cache is None else cache.shape[2]
                masks = given.get(side + "padding_mask"), given.get(side + "attention_mask")
                check_masks(side, x, source, keys, *masks)
                scores.append(self._scores_spec(x, keys))
            if cache is not None:
                caches.append(keras.KerasTensor(cache.shape, self.compute_dtype))
        outputs = [keras.KerasTensor(x.shape, self.compute_dtype), *caches]
        outputs += scores if given.get("return_attention_scores") else []
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def get_config(self) -> dict[str, Any]:
        widths = {"decoder": self._width, "encoder": self._source_width} if self.built else {}
        shapes = {f"{side}_sequence_shape": w and (None, None, w) for side, w in widths.items()}
        return {**super().get_config(), **shapes}


_CALL_ARGUMENTS = list(inspect.signature(TransformerDecoder.call).parameters)[1:]


def _open(
    kind: str, tensor: Tensor | None, index: Any, layer: Attention, x: Tensor, guard: Guard
) -> StackedCache | None:
    name = f"{kind}_attention_cache"
    if tensor is not None:
        return StackedCache(name, tensor, index, layer, x, guard)
    if index is not None:
        arguments.refuse(f"{name}_update_index", index, f"None where there is no `{name}`")
    return None
