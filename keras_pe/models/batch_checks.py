"""Checking each batch on the host, since a compiled step cannot raise and would learn NaN."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import keras
import numpy as np

from keras_pe import arguments, backend
from keras_pe.backend import Mixin
from keras_pe.keras_compat import training as compat
from keras_pe.layers.checks import (
    ValueChecks,
    boolean_mask,
    check_dense,
    check_float32_positions,
    check_indices,
    exact_in_32_bits,
)
from keras_pe.layers.positions.resolve import resolve_positions
from keras_pe.models.customizing import overrides
from keras_pe.models.side import Side
from keras_pe.models.unpadding import Planner


class ChecksBatches(Mixin):
    """A mixin for the reference models. A bad batch raises before it can change a weight."""

    def make_train_function(self: Any, force: bool = False) -> Any:
        super().make_train_function(force)
        self.train_function = _checking(self, self.train_function, labelled=True)
        return self.train_function

    def make_test_function(self: Any, force: bool = False) -> Any:
        super().make_test_function(force)
        self.test_function = _checking(self, self.test_function, labelled=True)
        return self.test_function

    def make_predict_function(self: Any, force: bool = False) -> Any:
        super().make_predict_function(force)
        self.predict_function = _checking(self, self.predict_function, labelled=False)
        return self.predict_function


def checking_arguments(method: Callable[..., Any]) -> Callable[..., Any]:
    """For `fit` and its like, which round arrays to 32 bits before any batch can be checked."""

    @wraps(method)
    def wrapper(model: Any, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        def narrowed(inputs: Any) -> Any:
            for side in model._parts.sides if type(inputs) is dict else ():
                inputs = side.with_exact_times(inputs)
            return _narrowed("x", inputs)

        if kwargs.get("class_weight") and len(model.output.shape) > 2:
            raise ValueError(
                "Keras applies `class_weight` to whole rows, but this model has a label for each "
                "token. Pass `sample_weight=weights[labels]` instead."
            )
        if isinstance(held_out := kwargs.get("validation_data"), list | tuple) and held_out:
            kwargs["validation_data"] = (narrowed(held_out[0]), *held_out[1:])
        return method(model, narrowed(x), *args, **kwargs)

    return wrapper


def _narrowed(name: Any, x: Any) -> Any:
    if type(x) is dict:
        return {key: _narrowed(key, value) for key, value in x.items()}
    if not isinstance(x, np.ndarray) or not x.size:
        return x
    # The extremes are found without a copy, since token ids may be a large mapped file.
    overflows = x.dtype.kind in "iu" and x.itemsize == 8 and max(-int(x.min()), x.max()) >= 2**31
    is_ids = name == "x" or str(name).endswith("token_ids")
    is_exact = str(name).endswith("positions") or (is_ids and overflows)
    return exact_in_32_bits(name, x) if is_exact else x


def _checking(model: Any, function: Callable[..., Any], labelled: bool) -> Callable[..., Any]:
    # A subclass with steps of its own may take any data, and change it on the way.
    steps = ("train_step", "test_step") if labelled else ("predict_step",)
    if getattr(function, "checks_batches", False) or overrides(model, "call", *steps):
        return function

    planner = Planner(model, labelled)

    @wraps(function, updated=())
    def checked(*arguments: Any) -> Any:
        *state, source = arguments  # Only JAX passes a state.
        is_iterator = not isinstance(source, list | tuple)
        batches = compat.next_batches(model, source) if is_iterator else source
        try:
            parts = [part for batch in compat.unpack_batches(batches) for part in _on_host(batch)]
            for part in parts:
                _check_batch(model, part, labelled)
        except ValueError:
            if state:
                compat.return_jax_state(model, *state)
            raise
        if len(parts) == 1 and model.steps_per_execution == 1:
            batches = [planner.with_plan(batches[0], parts[0])]
        return function(*state, iter(batches) if is_iterator else batches)

    checked.checks_batches = True  # type: ignore[attr-defined]
    return checked


def _on_host(batch: Any) -> Iterator[Any]:
    """The batch as NumPy arrays, once for each part of it that this process holds."""
    leaves = keras.tree.flatten(batch)
    for leaf in leaves:
        check_dense(leaf)
    parts = [backend.local_parts(leaf) for leaf in leaves]
    for index in range(max(map(len, parts))):
        chosen = (part[index % len(part)] for part in parts)
        arrays = [backend.to_numpy(x) if keras.ops.is_tensor(x) else x for x in chosen]
        yield keras.tree.pack_sequence_as(batch, arrays)


def _check_batch(model: Any, batch: Any, labelled: bool) -> None:
    """Arrays may have an axis before the batch, when several steps run in one execution."""
    x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
    named = model._by_name(x)
    for side in model._parts.sides:
        check_side(side, named)
    if labelled:
        fronts = {side.input_name: named[side.input_name] for side in model._parts.sides}
        for name, values in {**fronts, "labels": y, "sample_weight": weights}.items():
            _check_finite(name, values)
        model._check_labels(named, y)


def check_side(side: Side, named: dict[str, Any]) -> None:
    """Checks the token ids, mask and positions of one side, given as NumPy arrays."""
    given = {name: np.asarray(x) for name, x in side.optional_inputs(named).items()}
    if "padding_mask" in given:
        boolean_mask(side.prefix + "padding_mask", given["padding_mask"], ValueChecks())
    if "positions" in given:
        name, positions = side.prefix + "positions", given["positions"]
        _check_finite(name, positions)
        scheme = side.stack.position
        if exact_in_32_bits(name, positions).dtype.kind != positions.dtype.kind:
            positions = positions.astype("float32")  # As Keras will, although they are whole.
        if positions.dtype == "float32":
            check_float32_positions(name, positions)
        if scheme is not None and scheme.position_limit is not None and scheme.num_axes == 1:
            positions = positions if hasattr(scheme, "table_shape") else np.floor(positions)
            check_indices(positions, scheme.position_limit, "position", "the table's length")
    if "token_type_ids" in given and side.num_token_types:
        check_indices(
            given["token_type_ids"], side.num_token_types, "token type", "`num_token_types`"
        )
    main = named[side.input_name]
    if side.vocabulary_size is not None:
        check_indices(np.asarray(main), side.vocabulary_size, "token id", "the vocabulary size")
    if not side.reads_tokens:
        # Its mask is not known here, so the padding of a caller's embedding has to fit too.
        if side.stack.max_length is not None and not {"positions", "segment_ids"} & set(given):
            shapes = tuple(map(np.shape, keras.tree.flatten(main)))
            check_length(side, side.embedded_length(shapes) or 0)
        return
    ids = np.asarray(main)
    limit, length = side.stack.max_length, ids.shape[-1]
    if limit is not None and length > limit and "positions" not in given:
        rows = {name: x.reshape(-1, length) for name, x in given.items()}
        mask = side.layout.mask(ids.reshape(-1, length), rows.get("padding_mask"))
        counts = resolve_positions(length, 0, None, mask, rows.get("segment_ids"))
        check_length(side, int(keras.ops.max(counts)) + 1)


def check_length(side: Side, longest: int) -> None:
    arguments.fits_position_table(longest, side.stack.max_length)


def _check_finite(name: str, values: Any) -> None:
    for array in keras.tree.flatten(values):
        if (
            isinstance(array, np.ndarray)
            and array.dtype.kind == "f"
            and not np.isfinite(array).all()
        ):
            raise ValueError(f"A batch holds NaN or infinity in `{name}`. Replace or drop those.")
