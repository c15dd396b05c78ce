"""One compiled function for all decoder blocks that differ only in their weights."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import keras

from keras_pe import backend
from keras_pe.backend import Tensor
from keras_pe.layers.attention.cache import DecodingCache, KeyValueCache
from keras_pe.layers.blocks.decoder import TransformerDecoder
from keras_pe.layers.positions.scheme import PositionScheme
from keras_pe.layers.sublayers import is_stock, layers_in

#: What a block reads of a `DecodingCache`, other than its own keys and values.
_STEP = ("positions", "key_positions", "order", "key_order", "prompt_mask", "visible")


class SharedBlocks:
    """The `run_block` of a `DecodingCache`. Tracing and compiling then do not grow with depth."""

    def __init__(self, model: keras.Layer) -> None:
        # A subclass may compute anything, so it is never shared.
        blocks = [layer for layer in layers_in(model) if type(layer) is TransformerDecoder]
        kinds = {block: _kind(block) for block in blocks}
        first = {kind: block for block, kind in reversed(kinds.items())}
        functions = {kind: backend.shared_part(partial(_run, x)) for kind, x in first.items()}
        self._functions = {block: functions[kinds[block]] for block in blocks}
        #: How many blocks need no function of their own.
        self.spared = len(blocks) - len(first)

    def __call__(
        self,
        block: keras.Layer,
        x: Tensor,
        cache: DecodingCache,
        *source: Tensor | None,
    ) -> Tensor | None:
        if block not in self._functions:
            return None
        own, cross = cache.next_layer()
        weights = [keras.ops.convert_to_tensor(variable.value) for variable in block.variables]
        step = [getattr(cache, name) for name in _STEP]
        stored = own.pair, None if own.pair is None else own.next_slot, cross.pair
        x, own.pair, source_pair = self._functions[block](weights, x, step, stored, source)
        cross.pair = cross.pair or source_pair
        return x


def _run(
    block: keras.Layer,
    weights: list[Tensor],
    x: Tensor,
    step: list[Any],
    stored: Any,
    source: Any,
) -> tuple[Tensor, Any, Any]:
    """`block.decode` with another block's weights. Also returns the keys and values it made."""
    pair, next_slot, source_pair = stored
    own, cross = KeyValueCache(pair, 0 if pair is None else next_slot), KeyValueCache(source_pair)
    cache = DecodingCache(**dict(zip(_STEP, step, strict=True)), layers=[(own, cross)])
    with keras.StatelessScope(list(zip(block.variables, weights, strict=True))):
        x = block.decode(x, cache, *source)
    return x, own.pair, None if source_pair else cross.pair


def _kind(block: keras.Layer) -> Hashable:
    """Equal for blocks that compute the same function of their weights."""
    weights = tuple((tuple(variable.shape), variable.dtype) for variable in block.variables)
    return weights, *map(_settings, layers_in(block))


def _settings(layer: keras.Layer) -> Any:
    if isinstance(layer, PositionScheme) or not is_stock(type(layer)) or "call" in vars(layer):
        return id(layer)
    plain = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str | None) and name != "name" and name[0] != "_"
    }
    quantization = layer.quantization_mode and layer.quantization_config
    details = repr(plain), repr(quantization and quantization.get_config())
    return type(layer), layer.dtype_policy.name, id(getattr(layer, "activation", None)), details
