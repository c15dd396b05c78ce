"""From the call arguments of a block to an attention mask, with every shape checked."""

from dataclasses import dataclass, replace
from typing import Any

from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Tensor
from keras_pe.layers.attention.mask import HIDDEN, AttentionMask, Tokens
from keras_pe.layers.attention.options import AttentionOptions
from keras_pe.layers.attention.stacked_cache import StackedCache
from keras_pe.layers.checks import ValueChecks, boolean_mask
from keras_pe.layers.masks import both
from keras_pe.layers.positions.resolve import resolve_positions, segment_runs
from keras_pe.layers.positions.scheme import PositionScheme


@dataclass
class MaskBuilder:
    """Builds the mask of `queries` attending to `source`, both `(batch, length, width)`.

    `prefix` is that of the mask arguments, for error messages.
    """

    prefix: str
    queries: Tensor
    source: Tensor
    checks: ValueChecks
    cache: StackedCache | None = None

    def from_masks(
        self, padding_mask: Tensor | None, attention_mask: Tensor | None
    ) -> AttentionMask:
        """The two explicit masks and nothing else."""
        mask, allowed = (
            None if given is None else boolean_mask(self.prefix + name, given, self.checks)
            for name, given in (("padding_mask", padding_mask), ("attention_mask", attention_mask))
        )
        check_masks(self.prefix, self.queries, self.source, self._key_count, mask, allowed)
        if self.cache is not None:
            mask = self.cache.key_mask(mask)
        return AttentionMask(Tokens(), Tokens(mask=mask), allowed=allowed)

    def within_sequence(
        self,
        base: AttentionMask,
        causal: bool,
        window: int | None,
        scheme: PositionScheme | None,
        positions: Tensor | None,
        segment_ids: Tensor | None,
    ) -> AttentionMask:
        """Adds to `base` what only self-attention has: order, positions and segments."""
        cache, keys = self.cache, replace(base.keys)
        check_causal(scheme, causal)
        count = ops.shape(self.source)[1] if cache is None else ops.shape(cache.tensor)[2]
        if causal:
            keys.slots = ops.expand_dims(backend.arange(count), 0)
        if segment_ids is not None:
            keys.segments = segment_runs(self._per_key("segment_ids", segment_ids))
        if window is not None or (scheme is not None and positions is None):
            counts_all = scheme is not None and scheme.fixed_length
            mask = None if counts_all else keys.mask
            keys.order = ops.convert_to_tensor(
                resolve_positions(count, padding_mask=mask, segment_ids=keys.segments)
            )
        if positions is None:
            keys.positions = (
                None if scheme is None else scheme.coordinates(keys.order, keys.segments)
            )
            if scheme is not None and not causal and cache is None:
                scheme.check_whole(self.source.shape)
        elif scheme is None:
            raise ValueError("`positions` was given, but this layer has no `position` scheme.")
        else:
            positions = resolve_positions(None, positions=positions)
            positions = self._per_key("positions", positions, scheme.acts_on_pairs)
            if scheme.reads_length and keys.mask is not None and len(positions.shape) == 2:
                positions = backend.zero_unless(keys.mask, positions)
            keys.positions = scheme.coordinates(positions, keys.segments)
        queries = keys if cache is None else keys.select(cache.new_slots(self.queries))
        return replace(base, queries=queries, keys=keys, causal=causal, window=window)

    def across_sequences(
        self, base: AttentionMask, segment_ids: Tensor | None, source_segment_ids: Tensor | None
    ) -> AttentionMask:
        """Adds to `base` the segments that pair packed targets with their sources."""
        if (segment_ids is None) != (source_segment_ids is None):
            raise ValueError(
                "With cross-attention, pass both `segment_ids` and `encoder_segment_ids`, "
                "or neither."
            )
        if segment_ids is not None:
            base.queries.segments = ops.cast(segment_ids, "int32")
            source_ids = self._per_key("encoder_segment_ids", source_segment_ids)
            base.keys.segments = ops.cast(source_ids, "int32")
        return base

    def for_layer(
        self,
        options: AttentionOptions,
        scheme: PositionScheme | None,
        padding: tuple[Tensor | None, Tensor | None],
        attention_mask: Tensor | None,
        causal: bool,
        positions: Tensor | None,
        segment_ids: Tensor | None,
        bias: Tensor | None,
        key_positions: Tensor | None = None,
    ) -> AttentionMask:
        """The whole mask of a `MultiHeadAttention` call, whose keys may be another sequence."""
        real = both(*(m if m is None else boolean_mask("mask", m, self.checks) for m in padding))
        if attention_mask is not None and len(attention_mask.shape) == 2:
            attention_mask = ops.expand_dims(attention_mask, 0)
        if attention_mask is not None and len(attention_mask.shape) == 4:
            allowed = ops.convert_to_tensor(
                boolean_mask("attention_mask", attention_mask, self.checks)
            )
            scores = ops.cast(0 if bias is None else bias, "float32")
            attention_mask, bias = None, ops.where(allowed, scores, HIDDEN)
        base, window = self.from_masks(real, attention_mask), options.sliding_window
        lengths = self.queries.shape[1], self.source.shape[1]
        has_order = not all(x is None for x in (scheme, positions, segment_ids))
        is_one_sequence = self.queries is self.source or (lengths[0] == lengths[1] is not None)
        if key_positions is None and (has_order or is_one_sequence or self.cache is not None):
            if has_order or causal or window:
                self.checks.require(
                    backend.size(self.queries, 1) == backend.size(self.source, 1),
                    lambda: (
                        f"Queries and keys have the lengths {lengths}, so they are not one "
                        "sequence. Pass both `positions` and `key_positions`."
                    ),
                )
                base = self.within_sequence(base, causal, window, scheme, positions, segment_ids)
        elif key_positions is not None or causal or window:
            if key_positions is not None and (scheme is None or positions is None):
                raise ValueError("`key_positions` needs `positions` and a `position` scheme.")
            if segment_ids is not None:
                raise ValueError("`segment_ids` cannot be combined with `key_positions`.")
            check_causal(scheme, causal)
            is_ordered = causal or window is not None
            queries = _own_sequence(self.queries, scheme, positions, is_ordered)
            keys = _own_sequence(self.source, scheme, key_positions, is_ordered)
            keys.mask = base.keys.mask
            base = replace(base, queries=queries, keys=keys, causal=causal, window=window)
        return self.with_bias(base, bias, options.num_heads)

    def with_bias(self, base: AttentionMask, bias: Tensor | None, heads: int) -> AttentionMask:
        if bias is None:
            return base
        bias = ops.convert_to_tensor(bias)
        if not backend.is_float(bias):
            allowed = "floats to add to the scores (masks go in the attention mask)"
            arguments.refuse("attention_bias", backend.dtype_of(bias), allowed)
        batch, length = self.queries.shape[:2]
        sizes = {"batch": batch, "heads": heads, "queries": length, "keys": self._key_count}
        arguments.shape("attention_bias", bias.shape, **{k: (v, 1) for k, v in sizes.items()})
        return replace(base, bias=bias)

    @property
    def _key_count(self) -> Any:
        return self.source.shape[1] if self.cache is None else self.cache.tensor.shape[2]

    def _per_key(self, name: str, values: Tensor, whole: bool = True) -> Tensor:
        values = ops.convert_to_tensor(values)
        _check_per_token(name, values, self.source, self._key_count)
        if self.cache is None:
            return values
        if whole:
            self.cache.require_whole(name, values)
        return self.cache.per_slot(values)


def _own_sequence(
    x: Tensor, scheme: PositionScheme | None, positions: Tensor | None, is_ordered: bool
) -> Tokens:
    """The tokens of one of two sequences. Causal mask and window compare their positions."""
    if scheme is None:
        indices = ops.expand_dims(backend.arange(ops.shape(x)[1]), 0)
        return Tokens(slots=indices, order=indices)
    positions = ops.convert_to_tensor(scheme.positions_along(x, 1, 0, positions))
    if scheme.reads_length or (is_ordered and len(positions.shape) == 3):
        raise ValueError(
            "`key_positions` cannot serve a scaling that follows the length. Beside a causal mask "
            "or a window, they must be one plain number for each token."
        )
    return Tokens(slots=positions, order=positions, positions=positions)


def check_causal(scheme: PositionScheme | None, causal: bool) -> None:
    if scheme is not None and scheme.needs_causal_mask and not causal:
        raise ValueError(f"{type(scheme).__name__} is defined for causal attention only.")


def check_masks(
    prefix: str,
    queries: Tensor,
    source: Tensor,
    key_count: Any,
    padding_mask: Tensor | None,
    attention_mask: Tensor | None,
) -> None:
    """Checks the shapes of the masks. The tensors may be symbolic."""
    if padding_mask is not None:
        _check_per_token(f"{prefix}padding_mask", padding_mask, source, key_count)
    if attention_mask is not None:
        batch, length = queries.shape[:2]
        sizes = {"batch": (batch, 1), "queries": (length, 1), "keys": (key_count, 1)}
        arguments.shape(f"{prefix}attention_mask", attention_mask.shape, **sizes)


def _check_per_token(name: str, values: Tensor, source: Tensor, key_count: Any) -> None:
    batch, length = source.shape[:2]
    shape = values.shape[:2] if name == "positions" else values.shape  # Without their axes.
    arguments.shape(name, shape, batch=(batch, 1), length=(length, key_count))
