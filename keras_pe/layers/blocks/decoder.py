import inspect
from typing import Any

import keras

from keras_pe import backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.attention.cache import DecodingCache
from keras_pe.layers.attention.layer import Context
from keras_pe.layers.attention.mask_builder import MaskBuilder, check_masks
from keras_pe.layers.attention.stacked_cache import StackedCache
from keras_pe.layers.base import register
from keras_pe.layers.blocks.block import TransformerBlock
from keras_pe.layers.blocks.decoding import RUNNING, Decodes, refuse_while_decoding
from keras_pe.layers.checks import ValueChecks, check_sequence
from keras_pe.layers.masks import first_given, padding_of


@register
class TransformerDecoder(Decodes, TransformerBlock):
    """One decoder block: causal self-attention, cross-attention, then a feed-forward network.

    It has cross-attention if its first call has an `encoder_sequence`. The constructor arguments
    are `BlockOptions`. In masks, 1 means attend.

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
        positions: As in `TransformerEncoder`. With a cache and a scheme that acts on scores
            or values, it covers the whole cache.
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
        x, checks = self._prepare("decoder_sequence", decoder_sequence, self._width), ValueChecks()
        source = source_padding = None
        if self._source_width is not None:
            source = self._prepare("encoder_sequence", encoder_sequence, self._source_width)
            source_padding = padding_of(
                encoder_sequence, encoder_padding_mask, encoder_sequence_mask
            )
        if RUNNING.cache is not None:
            refuse_while_decoding(
                decoder_attention_mask=decoder_attention_mask,
                encoder_attention_mask=encoder_attention_mask,
                self_attention_cache=self_attention_cache,
                use_causal_mask=None if use_causal_mask else False,
                positions=positions,
                segment_ids=segment_ids,
                attention_bias=attention_bias,
            )
            contexts = self._decoding_contexts(
                RUNNING.cache, source, source_padding, return_attention_scores
            )
            x, scores = self._forward(x, *contexts, training)
            return (x, *scores) if return_attention_scores else x

        index, layer = self_attention_cache_update_index, self._self_attention_layer
        caches = [cache := _open("self", self_attention_cache, index, layer, x, checks)]
        builder = MaskBuilder("decoder_", x, x, checks, cache)
        padding = padding_of(decoder_sequence, decoder_padding_mask, mask, decoder_sequence_mask)
        visible = builder.from_masks(padding, decoder_attention_mask)
        visible = builder.within_sequence(
            visible, use_causal_mask, self.sliding_window, self.position, positions, segment_ids
        )
        visible = builder.with_bias(visible, attention_bias, self.num_heads)
        own, cross = Context(visible, self.position, None, cache, return_attention_scores), None

        if source is not None:
            if cache is not None and segment_ids is not None:
                segment_ids = backend.take(segment_ids, cache.new_slots(x), axis=1)
            index, layer = cross_attention_cache_update_index, self._cross_attention_layer
            caches += [cache := _open("cross", cross_attention_cache, index, layer, source, checks)]
            builder = MaskBuilder("encoder_", x, source, checks, cache)
            visible = builder.from_masks(source_padding, encoder_attention_mask)
            visible = builder.across_sequences(visible, segment_ids, encoder_segment_ids)
            cross = Context(visible, None, source, cache, return_attention_scores)

        x, scores = self._forward(x, own, cross, training)
        outputs = [x, *(cache.tensor for cache in caches if cache is not None)]
        outputs += scores if return_attention_scores else []
        return checks.apply(x) if len(outputs) == 1 else tuple(map(checks.apply, outputs))

    def _decoding_contexts(
        self,
        step: DecodingCache,
        source: Tensor | None,
        source_padding: Tensor | None,
        return_weights: bool,
    ) -> tuple[Context, Context | None]:
        own_cache, source_cache = step.next_layer()
        visible = step.self_attention_mask(self.sliding_window, self.position)
        own = Context(visible, self.position, None, own_cache, return_weights)
        if source is None:
            return own, None
        visible = step.cross_attention_mask(first_given(RUNNING.source_padding, source_padding))
        return own, Context(visible, None, source, source_cache, return_weights)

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
    kind: str, tensor: Tensor | None, index: Any, layer: keras.Layer, x: Tensor, checks: ValueChecks
) -> StackedCache | None:
    name = f"{kind}_attention_cache"
    return StackedCache.open(name, f"{name}_update_index", tensor, index, layer, x, checks)
