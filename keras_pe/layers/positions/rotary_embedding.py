from dataclasses import asdict, fields, replace
from typing import Any

from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Shape, Tensor
from keras_pe.layers.base import register
from keras_pe.layers.positions.angles import sin_cos
from keras_pe.layers.positions.rotary_scaling import RotaryScaling
from keras_pe.layers.positions.scheme import PositionScheme, sequence_axis, spread

PAIRINGS = ("half", "adjacent")
_SCALING_ARGUMENTS = frozenset(field.name for field in fields(RotaryScaling))


def _scaling_property(name: str) -> property:
    def refuse(_: Any, value: Any) -> None:
        raise AttributeError(
            f"Compiled functions would miss a new `{name}`. "
            f"Use `keras_pe.layers.set_rotary_scaling(model, {name}={value!r})`."
        )

    return property(lambda layer: getattr(layer.scaling, name), refuse)


@register
class RotaryEmbedding(PositionScheme):
    """Rotary positions (RoPE): turns pairs of features by an angle that grows with position.

    Pass it to a block or a model as `position`, or call it on queries and keys yourself.
    `set_rotary_scaling` changes the scaling of a trained model.

    Args:
        max_wavelength: The base of the frequencies, often called theta.
        scaling_factor: How many times longer than the trained length the context is.
        rope_type: `"linear"`, `"ntk"`, `"yarn"` or `"llama3"`. KerasHub's `"dynamic"` is also
            accepted: it divides all frequencies by `scaling_factor ** (d / (d - 2))`.
        beta_fast: YaRN leaves alone the pairs that turn more often than this in the trained length.
        beta_slow: YaRN fully scales the pairs that turn less often than this.
        original_max_position_embeddings: The trained length, for YaRN and Llama 3.
        truncate: Whether YaRN rounds the ends of its ramp to whole pairs.
        sequence_axis: The axis that positions run along, when called as a layer.
        feature_axis: The axis of the features, when called as a layer.
        denominator_dim: The `d` in `max_wavelength ** (-2i / d)`. Default: the rotated width.
        pairing: `"half"` pairs feature `i` with `i + d / 2`, `"adjacent"` pairs `2i` with `2i + 1`.
        rotary_dim: Rotate only this many leading features. Default: all.
        low_freq_factor: Llama 3 fully scales the pairs that turn less often than this.
        high_freq_factor: Llama 3 leaves alone the pairs that turn more often than this.

    Call arguments:
        inputs: `(batch, length, features)` or `(batch, length, heads, features)`.
        start_index: Position of the first token, an integer or a tensor.
        positions: `(length,)` or `(batch, length)`. Overrides `start_index`.

    Returns:
        The rotated inputs.

    Example:

    >>> rotary = pe.layers.RotaryEmbedding(rope_type="yarn", scaling_factor=4)
    >>> decoder = pe.layers.TransformerDecoder(32, num_heads=2, position=rotary)
    >>> tuple(decoder(np.ones((1, 5, 16))).shape)
    (1, 5, 16)
    """

    def __init__(
        self,
        max_wavelength: float = 10000,
        scaling_factor: float = 1.0,
        rope_type: str = "linear",
        beta_fast: float = 32.0,
        beta_slow: float = 1.0,
        original_max_position_embeddings: int = 4096,
        truncate: bool = True,
        sequence_axis: int = 1,
        feature_axis: int = -1,
        denominator_dim: int | None = None,
        pairing: str = "half",
        rotary_dim: int | None = None,
        low_freq_factor: float = 1.0,
        high_freq_factor: float = 4.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.max_wavelength = arguments.number(
            "max_wavelength", max_wavelength, "above 1", lambda base: base > 1
        )
        self.sequence_axis = arguments.integer("sequence_axis", sequence_axis, None)
        self.feature_axis = arguments.integer("feature_axis", feature_axis, None)
        self.denominator_dim = arguments.optional_integer("denominator_dim", denominator_dim)
        self.pairing = arguments.choice("pairing", pairing, PAIRINGS)
        self.rotary_dim = arguments.optional_integer("rotary_dim", rotary_dim, 2)
        self._scaling = RotaryScaling(
            rope_type=rope_type,
            scaling_factor=scaling_factor,
            original_max_position_embeddings=original_max_position_embeddings,
            beta_fast=beta_fast,
            beta_slow=beta_slow,
            truncate=truncate,
            low_freq_factor=low_freq_factor,
            high_freq_factor=high_freq_factor,
        )

    @property
    def scaling(self) -> RotaryScaling:
        return self._scaling

    scaling_factor = _scaling_property("scaling_factor")
    rope_type = _scaling_property("rope_type")
    beta_fast = _scaling_property("beta_fast")
    beta_slow = _scaling_property("beta_slow")
    original_max_position_embeddings = _scaling_property("original_max_position_embeddings")
    truncate = _scaling_property("truncate")
    low_freq_factor = _scaling_property("low_freq_factor")
    high_freq_factor = _scaling_property("high_freq_factor")

    def rescale(self, **changes: Any) -> None:
        """Changes scaling arguments. `set_rotary_scaling` also renews compiled functions."""
        for name in changes:
            arguments.choice("scaling argument", name, sorted(_SCALING_ARGUMENTS))
        self._scaling = replace(self._scaling, **changes)
        self.revision += 1

    def build(self, input_shape: Shape) -> None:
        _, features = self._axes(input_shape)
        self.rotated_width(input_shape[features])

    def rotated_width(self, features: int) -> int:
        width = self.rotary_dim or features
        if width % 2 or width > features:
            allowed = f"even and at most the number of features per head, {features}"
            arguments.refuse("rotary_dim", width, allowed)
        return width

    def transform(self, queries: Tensor, keys: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        sin, cos = (spread(table, 1, 4) for table in self._tables(positions, queries))
        return rotate(queries, sin, cos, self.pairing), rotate(keys, sin, cos, self.pairing)

    def call(
        self, inputs: Tensor, start_index: int | Tensor = 0, positions: Tensor | None = None
    ) -> Tensor:
        axis, features = self._axes(inputs.shape)
        x = ops.moveaxis(ops.cast(inputs, self.compute_dtype), features, -1)
        tables = self._tables(self.positions_along(x, axis, start_index, positions), x)
        sin, cos = (spread(table, axis, len(x.shape)) for table in tables)
        return ops.moveaxis(rotate(x, sin, cos, self.pairing), -1, features)

    def _axes(self, shape: Shape) -> tuple[int, int]:
        """The sequence axis once features are moved last, and the feature axis before."""
        rank = len(shape)
        axis = arguments.integer("sequence_axis", self.sequence_axis, -rank, rank - 1) % rank
        features = arguments.integer("feature_axis", self.feature_axis, -rank, rank - 1) % rank
        order = [i for i in range(rank) if i != features] + [features]
        moved = [shape[i] for i in order]
        return sequence_axis("sequence_axis", order.index(axis), moved), features

    def _tables(self, positions: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        frequencies = self._scaling.frequencies(
            self.rotated_width(int(x.shape[-1])), self.max_wavelength, self.denominator_dim
        )
        sin, cos = sin_cos(positions, frequencies, backend.dtype_of(x))
        amplitude = self._scaling.amplitude
        return (sin, cos) if amplitude == 1 else (sin * amplitude, cos * amplitude)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **asdict(self._scaling),
            "max_wavelength": self.max_wavelength,
            "sequence_axis": self.sequence_axis,
            "feature_axis": self.feature_axis,
            "denominator_dim": self.denominator_dim,
            "pairing": self.pairing,
            "rotary_dim": self.rotary_dim,
        }


def rotate(x: Tensor, sin: Tensor, cos: Tensor, pairing: str) -> Tensor:
    """Turns the leading pairs of the last axis of `x`, in the precision of `sin`."""
    pairs, features = int(sin.shape[-1]), int(x.shape[-1])
    head = ops.cast(x[..., : 2 * pairs], sin.dtype)
    if pairing == "half":
        a, b = head[..., :pairs], head[..., pairs:]
        turned = ops.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
    else:
        a, b = ops.unstack(ops.reshape(head, (*ops.shape(head)[:-1], pairs, 2)), 2, axis=-1)
        turned = ops.reshape(ops.stack([a * cos - b * sin, a * sin + b * cos], -1), ops.shape(head))
    turned = ops.cast(turned, x.dtype)
    return turned if features == 2 * pairs else ops.concatenate([turned, x[..., 2 * pairs :]], -1)
