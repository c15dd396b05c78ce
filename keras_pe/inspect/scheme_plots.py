"""Pictures of position schemes, drawn from the hooks that need no data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from keras_pe import arguments, backend
from keras_pe.inspect.canvas import Axes, heat_map, labelled, legend
from keras_pe.layers import PositionScheme, split_timestamps
from keras_pe.layers.positions.registry import ATTENTION_NAMES, EMBEDDING_NAMES, get_scheme


def plot_encoding(
    scheme: Any, length: int | None = None, width: int | None = None, ax: Axes | None = None
) -> Axes:
    """A heat map of what a scheme gives each position.

    That is the vector it adds; or for rotary schemes, a vector of ones after turning; or for
    score biases, each head's bias as seen from the last position.

    Args:
        scheme: A scheme layer, such as `model.encoder.position`, or a scheme's name.
        length: Number of positions. Default: all of a table or grid, else 100.
        width: Number of channels, or of heads for a score bias. Default: what the scheme was
            built for, else 512 for embeddings, 64 for a rotary head, and 8 heads.
        ax: The axes to draw on. Default: those of a new figure.

    Example:

    >>> pe.inspect.plot_encoding("sine", length=100, width=512).get_xlabel()
    'channel'
    """
    view = _View(scheme, length, width)
    if view.is_bias:
        bias = view.bias(view.length - 1).T
        ax = labelled(ax, view.title, "head", "key position")
        return heat_map(ax, bias, "bias for the last query")
    vectors = view.vectors()
    meaning = "value" if view.scheme.acts_on_embeddings else "a vector of ones, turned"
    return heat_map(labelled(ax, view.title, "channel", "position"), vectors, meaning)


def plot_waves(
    scheme: Any,
    channels: Sequence[int] = (0, 1, 2, 3),
    length: int | None = None,
    width: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Single `channels` of an encoding, by position. The rest is as in `plot_encoding`."""
    view = _View(scheme, length, width)
    vectors = view.vectors()
    chosen = [arguments.integer("channels", c, 0, view.width - 1) for c in np.ravel(channels)]
    ax = labelled(ax, view.title, "position", "value")
    for channel in chosen:
        ax.plot(vectors[:, channel], label=f"channel {channel}")
    return legend(ax)


def plot_similarity(
    scheme: Any, length: int | None = None, width: int | None = None, ax: Axes | None = None
) -> Axes:
    """The cosine between the encodings of any two positions. Arguments: see `plot_encoding`."""
    view = _View(scheme, length, width)
    cosines = view.cosines()
    ax = labelled(ax, view.title, "position", "position")
    return heat_map(ax, cosines, "cosine similarity", aspect="equal")


def plot_decay(
    scheme: Any, length: int | None = None, width: int | None = None, ax: Axes | None = None
) -> Axes:
    """How a scheme weighs distance, seen from the middle position.

    A score bias gives a line per head. Other schemes give the cosine between the encodings, which
    for a rotary scheme is the relative score of a query and a key of all ones. A scheme that must
    be causal is drawn for earlier keys only. The arguments are those of `plot_encoding`.
    """
    view = _View(scheme, length, width)
    middle = view.length // 2
    lines = view.bias(middle) if view.is_bias else view.likeness(middle)[None]
    lines = lines[:, : middle + 1] if view.scheme.needs_causal_mask else lines
    meaning = "cosine similarity" if view.scheme.acts_on_embeddings else "relative score"
    meaning = "bias" if view.is_bias else meaning
    ax = labelled(ax, view.title, "key position minus query position", meaning)
    for head, line in enumerate(lines):
        name = f"head {head}" if view.is_bias else view.title
        ax.plot(np.arange(len(line)) - middle, line, label=name)
    return legend(ax) if len(ax.get_lines()) > 1 else ax


class _View:
    """A built scheme, and the sizes to draw it at."""

    def __init__(self, position: Any, length: int | None, width: int | None) -> None:
        length = arguments.optional_integer("length", length)
        width = arguments.optional_integer("width", width)
        scheme = get_scheme(position, EMBEDDING_NAMES + ATTENTION_NAMES, max_length=length or 100)
        if scheme is None or not (scheme.acts_on_embeddings or scheme.acts_in_attention):
            arguments.refuse("scheme", position, "a position scheme or the name of one")
        self.title = type(scheme).__name__
        if not any(map(scheme.has_hook, ("encode", "transform", "score_bias"))):
            raise ValueError(f"What {self.title} does depends on the data. Use `plot_attention`.")
        self.is_bias = not scheme.acts_on_embeddings and not scheme.has_hook("transform")
        own_length = scheme.fixed_length or getattr(scheme, "sequence_length", None)
        self.length: int = length or own_length or 100
        built_for = next(iter((scheme.get_build_config() or {}).values()), None)
        if width is None and isinstance(built_for, list | tuple):
            width = built_for[1 if self.is_bias else -1]
        if self.is_bias:
            self.width: int = width or getattr(scheme, "num_heads", None) or 8
            shape: tuple[Any, ...] = (None, self.width, None, None)
        elif scheme.acts_on_embeddings:
            self.width = width or (scheme.weights[0].shape[-1] if scheme.weights else 512)
            shape = (None, None, self.width)
        else:
            self.width = width or 64
            shape = (None, None, 1, self.width)
        if not scheme.built:  # Building the caller's layer would fix its width.
            scheme = type(scheme).from_config(scheme.get_config())
            scheme.build(shape)
        self.scheme: PositionScheme = scheme
        steps = np.arange(self.length, dtype="int32")[None]
        if scheme.takes_timestamps:
            steps = split_timestamps(steps * float(scheme.time_unit))
        self._positions = scheme.coordinates(ops.convert_to_tensor(steps))

    def vectors(self) -> np.ndarray:
        """`(length, width)`."""
        if self.is_bias:
            raise ValueError(f"{self.title} biases scores and has no vectors. Use `plot_decay`.")
        if self.scheme.acts_on_embeddings:
            return _floats(self.scheme.encode(self._positions, self.width))[0]
        queries, keys = self._turned_ones()
        if not np.allclose(queries, keys):
            raise ValueError(f"{self.title} treats queries and keys differently. Use `plot_decay`.")
        return keys

    def _turned_ones(self) -> list[np.ndarray]:
        ones = ops.ones((1, self.length, 1, self.width))
        return [_floats(x)[0, :, 0] for x in self.scheme.transform(ones, ones, self._positions)]

    def likeness(self, query: int) -> np.ndarray:
        """Of each position to that of the query, which gets 1."""
        if self.scheme.acts_on_embeddings:
            return self.cosines()[query]
        queries, keys = self._turned_ones()
        scores = keys @ queries[query]
        return scores / scores[query]

    def cosines(self) -> np.ndarray:
        vectors = self.vectors()
        unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-30)
        return unit @ unit.T

    def bias(self, query: int) -> np.ndarray:
        """`(heads, length)`, for a query at that position."""
        keys = self._positions
        bias = self.scheme.score_bias(keys[:, query : query + 1], keys, self.width)
        return _floats(bias)[0, :, 0]


def _floats(x: backend.Tensor) -> np.ndarray:
    return backend.to_numpy(ops.cast(x, "float32"))
