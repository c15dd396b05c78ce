"""The `position` argument: a name, a scheme layer, or a scheme's config."""

from typing import Any

from keras_pe import arguments
from keras_pe.layers.positions.alibi_bias import AlibiBias
from keras_pe.layers.positions.contextual_encoding import ContextualPositionEncoding
from keras_pe.layers.positions.fire_bias import FireBias
from keras_pe.layers.positions.position_embedding import PositionEmbedding
from keras_pe.layers.positions.relative_position_bias import RelativePositionBias
from keras_pe.layers.positions.rotary_embedding import RotaryEmbedding
from keras_pe.layers.positions.scheme import PositionScheme
from keras_pe.layers.positions.shaw_embedding import ShawEmbedding
from keras_pe.layers.positions.sine_position_encoding import SinePositionEncoding
from keras_pe.layers.positions.xpos_embedding import XPosEmbedding
from keras_pe.layers.sharing import deserialize_shared

EMBEDDING_NAMES = ("sine", "learned")
ATTENTION_NAMES = ("rotary", "alibi", "relative", "shaw", "xpos", "fire", "cope")
_WITHOUT_ARGUMENTS = {
    "sine": SinePositionEncoding,
    "rotary": RotaryEmbedding,
    "alibi": AlibiBias,
    "shaw": ShawEmbedding,
    "xpos": XPosEmbedding,
    "fire": FireBias,
    "cope": ContextualPositionEncoding,
}


def get_attention_scheme(position: Any, causal: bool, dtype: Any) -> PositionScheme | None:
    scheme = get_scheme(position, ATTENTION_NAMES, causal=causal, dtype=dtype)
    if scheme is not None and not scheme.acts_in_attention:
        allowed = "a scheme that acts in attention (AddPositions takes those for embeddings)"
        arguments.refuse("position", position, allowed)
    return scheme


def get_scheme(
    position: Any,
    names: tuple[str, ...],
    *,
    causal: bool = False,
    max_length: int | None = None,
    **layer_arguments: Any,
) -> PositionScheme | None:
    """The scheme that `position` stands for. `names` are those that the caller accepts."""
    position = deserialize_shared(position)
    if position is None:
        return None
    if isinstance(position, PositionScheme):
        position.is_held = True
        return position
    if not isinstance(position, str) or position not in names:
        allowed = f"a PositionScheme layer or one of {', '.join(map(repr, names))}"
        if isinstance(position, str) and position in EMBEDDING_NAMES:
            allowed += f" ({position!r} acts on embeddings: use AddPositions before the blocks)"
        arguments.refuse("position", position, allowed)
    if position == "learned":
        length = arguments.integer("max_length", max_length)
        scheme: PositionScheme = PositionEmbedding(length, **layer_arguments)
    elif position == "relative":
        scheme = RelativePositionBias(bidirectional=not causal, **layer_arguments)
    else:
        scheme = _WITHOUT_ARGUMENTS[position](**layer_arguments)
    return get_scheme(scheme, names)
