"""Users' prompts and sources as inputs of `generate.onnx`, with the checks that the models make."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_pe import arguments
from keras_pe.generation.prompts import (
    ArraySources,
    Rows,
    array_sources,
    pad_rows,
    target_prompts,
    token_rows,
)
from keras_pe.runtime.manifest import ModelFacts

_FEATURES = "encoder_inputs"


@dataclass
class Inputs:
    """The rows of one call. The prompts of an encoder-decoder begin with its start token."""

    prompts: Rows
    sources: Rows | ArraySources | None
    pad: int
    features: list[Any]  #: ONNX Runtime's descriptions of the inputs that are not token ids.

    def size(self, row: int) -> tuple[Any, ...]:
        """A shape that all rows of a batch must share, then the lengths to sort by."""
        if isinstance(self.sources, ArraySources):
            return self.sources.shape(row), 0, len(self.prompts[row])
        return (), len(self.sources[row]) if self.sources else 0, len(self.prompts[row])

    def feeds(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        prompts = [self.prompts[row] for row in rows]
        if self.sources is None:
            return self._token_feeds(prompts)
        prefix = pad_rows(prompts, max(map(len, prompts)), -1, "int32")[0][:, 1:]
        if isinstance(self.sources, Rows):
            return {"prefix": prefix, **self._token_feeds([self.sources[row] for row in rows])}
        arrays, mask = self.sources.flat_batch(rows)
        if not self.features:
            return {"prefix": prefix, "token_ids": arrays[0].astype("int32"), "padding_mask": mask}
        pairs = zip(self.features, arrays, strict=True)
        return {"prefix": prefix, **{spec.name: _as_input(spec, x) for spec, x in pairs}}

    def _token_feeds(self, rows: list[np.ndarray]) -> dict[str, np.ndarray]:
        token_ids, mask = pad_rows(rows, max(1, *map(len, rows)), self.pad, "int32")
        return {"token_ids": token_ids, "padding_mask": mask}


def read(given: Any, mask: Any, prefix: Any, facts: ModelFacts, graph_inputs: list[Any]) -> Inputs:
    pad = facts.pad_token_id
    features = [spec for spec in graph_inputs if spec.name.startswith(_FEATURES)]
    if not any(spec.name == "prefix" for spec in graph_inputs):
        if prefix is not None:
            arguments.refuse("prefix", prefix, "left out for a model without an encoder")
        pad_is_token = pad in (facts.start_token_id, *facts.end_token_ids)
        prompts = token_rows("token_ids", given, pad, mask, pad_is_token=pad_is_token)
        return Inputs(
            _checked(prompts, facts.vocabulary_size, facts.max_length), None, pad or 0, []
        )

    sources: Rows | ArraySources
    if features:
        if mask is not None:
            arguments.refuse("padding_mask", mask, "left out: the embedding model makes the mask")
        sources = array_sources(_in_order(given, [spec.name for spec in features]), pad, False)
    else:
        sources = token_rows("token_ids", given, pad, mask)
        _checked(sources, facts.source_vocabulary_size, facts.max_source_length)
        if not facts.pads_sources:
            sources = _in_place(given, mask, pad)
    prompts = target_prompts(prefix, len(sources), facts.start_token_id, pad)
    return Inputs(
        _checked(prompts, facts.vocabulary_size, facts.max_length), sources, pad or 0, features
    )


def _in_place(token_ids: Any, mask: Any, pad: int | None) -> ArraySources:
    """Sources that keep their padding where it is, as those on a grid must."""
    sources = array_sources(token_ids, pad)
    if mask is None or not len(sources):
        return sources
    real, _ = pad_rows(list(map(np.asarray, mask)), sources.shape(0)[0][0], 0, "bool")
    return ArraySources([(ids, part) for (ids, _), part in zip(sources.rows, real, strict=True)])


def _checked(rows: Rows, vocabulary_size: int | None, max_length: int | None) -> Rows:
    ids = np.concatenate([[0], *rows])
    arguments.indices(ids, vocabulary_size or 2**31, "token id", "the vocabulary size")
    arguments.fits_position_table(max(map(len, rows), default=0), max_length)
    return rows


def _in_order(given: Any, names: list[str]) -> Any:
    """Several inputs as a dict, whose sorted keys follow the order of the graph's inputs."""
    if names == [_FEATURES]:
        return given
    keys = [name.removeprefix(f"{_FEATURES}_") for name in names]
    if isinstance(given, list | tuple):
        given = {str(index): part for index, part in enumerate(given)}
    if not isinstance(given, dict) or set(given) != set(keys):
        received = list(given) if isinstance(given, dict) else type(given).__name__
        raise ValueError(f"The model takes the inputs {keys}. Received: {received}")
    return {index: given[key] for index, key in enumerate(keys)}


def _as_input(spec: Any, x: np.ndarray) -> np.ndarray:
    sizes = {f"axis_{axis}": size for axis, size in enumerate(spec.shape)}
    arguments.shape(spec.name, x.shape, **sizes)
    kind = spec.type.removeprefix("tensor(").removesuffix(")")
    converted = x.astype({"float": "float32"}.get(kind, kind))
    if converted.dtype.kind != "f" and not np.array_equal(converted, x):
        raise ValueError(f"`{spec.name}` holds values that {converted.dtype} cannot hold.")
    return converted
