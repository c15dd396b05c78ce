from dataclasses import replace
from typing import Any

import keras
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Shape, Tensor
from keras_pe.keras_compat.masks import set_mask
from keras_pe.layers.base import register
from keras_pe.layers.blocks.decoder import TransformerDecoder
from keras_pe.layers.blocks.decoding import RUNNING, Decodes, refuse_while_decoding
from keras_pe.layers.blocks.dropout import Dropout
from keras_pe.layers.blocks.encoder import TransformerEncoder
from keras_pe.layers.blocks.norms import make_norm
from keras_pe.layers.blocks.options import BlockOptions
from keras_pe.layers.checks import check_sequence
from keras_pe.layers.composite import CompositeLayer
from keras_pe.layers.masks import padding_of
from keras_pe.layers.positions.add_positions import AddPositions
from keras_pe.layers.positions.registry import ATTENTION_NAMES, EMBEDDING_NAMES, get_scheme
from keras_pe.layers.sharing import serialize_shared
from keras_pe.layers.sublayers import fresh_initializer

_CACHES = ("self_attention_cache", "cross_attention_cache")


@register
class TransformerStack(Decodes, CompositeLayer):
    """Vectors in, vectors out: positions, dropout, blocks and, after pre-norm blocks, a norm.

    Args:
        num_layers: Number of blocks.
        intermediate_dim: Width of the feed-forward networks.
        num_heads: Number of attention heads.
        causal: False makes `TransformerEncoder` blocks, and True `TransformerDecoder` blocks.
        position: Any scheme's name or layer, or None. All blocks share it.
        max_length: Size of the table, for `"learned"`.
        embedding_norm: Whether a norm follows the positions, as in BERT.
        **kwargs: The other `BlockOptions`.

    Call arguments:
        inputs: `(batch, length, width)`.
        **kwargs: Those of `TransformerEncoder`, or of `TransformerDecoder` if `causal`. A cache is
            `(batch, num_layers, 2, slots, key_value_heads, head_dim)`.

    Returns:
        What one block returns. Caches and attention weights have an axis for the blocks after
        the batch.

    Example:

    >>> stack = pe.layers.TransformerStack(3, intermediate_dim=64, num_heads=4, position="sine")
    >>> stack(keras.Input((None, 32))).shape
    (None, None, 32)
    """

    def __init__(
        self,
        num_layers: int,
        intermediate_dim: int,
        num_heads: int,
        causal: bool = False,
        position: Any = None,
        max_length: int = 512,
        embedding_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        options = BlockOptions.take_from(kwargs, intermediate_dim, num_heads)
        super().__init__(**kwargs)
        self.num_layers = arguments.integer("num_layers", num_layers)
        self.causal, self.options = arguments.flag("causal", causal), options
        own = {"dtype": self.dtype_policy, "name": f"{self.name}_position"}
        if isinstance(position, str) and position == "learned":
            # On the scale of the inputs. A smaller table takes long to have any effect.
            own["initializer"] = keras.initializers.RandomNormal(stddev=0.5)
        names = EMBEDDING_NAMES + ATTENTION_NAMES
        scheme = get_scheme(position, names, causal=self.causal, max_length=max_length, **own)
        self.position, self.add_positions, self.norm = scheme, None, None
        if scheme is not None and (scheme.acts_on_embeddings or not scheme.acts_in_attention):
            self.add_positions = AddPositions(scheme, **self._part("add_positions"))
        self.embedding_norm = None
        if arguments.flag("embedding_norm", embedding_norm):
            self.embedding_norm = make_norm(*options.norm_settings, **self._part("embedding_norm"))
        self.dropout = Dropout(options.dropout, **self._part("dropout"))
        self.blocks = [self._block(index) for index in range(self.num_layers)]
        if options.normalize_first:
            self.norm = make_norm(*options.norm_settings, **self._part("norm"))

    def _part(self, name: str) -> dict[str, Any]:
        return {"dtype": self.dtype_policy, "name": f"{self.name}_{name}"}

    def _block(self, index: int) -> keras.Layer:
        in_attention = self.position is not None and self.position.acts_in_attention
        side = f"{self.causal}/{index}"
        options = replace(
            self.options,
            position=self.position if in_attention else None,
            stochastic_depth=self.options.stochastic_depth * (index + 1) / self.num_layers,
            kernel_initializer=fresh_initializer(self.options.kernel_initializer, side),
            bias_initializer=fresh_initializer(self.options.bias_initializer, side),
        )
        kind = TransformerDecoder if self.causal else TransformerEncoder
        return kind(**vars(options), **self._part(str(index)))

    @property
    def max_length(self) -> int | None:
        """The most tokens that the position scheme takes, if it has a limit."""
        return None if self.position is None else self.position.position_limit

    def build(self, inputs_shape: Shape, encoder_sequence_shape: Shape | None = None) -> None:
        check_sequence("inputs", inputs_shape)
        shapes = (inputs_shape, encoder_sequence_shape) if self.causal else (inputs_shape,)
        for layer in (self.add_positions, self.embedding_norm, *self.blocks, self.norm):
            if layer is not None and not layer.built:
                layer.build(*(shapes if layer in self.blocks else shapes[:1]))

    def call(
        self,
        inputs: Tensor,
        encoder_sequence: Tensor | None = None,
        training: bool | None = None,
        *,
        self_attention_cache_update_index: int | Tensor | None = None,
        cross_attention_cache_update_index: int | Tensor | None = None,
        use_causal_mask: bool = True,
        return_attention_scores: bool = False,
        **kwargs: Tensor | None,
    ) -> Any:
        # Keras lets `kwargs` hold tensors only, so the other arguments are named.
        given: dict[str, Any] = {
            **kwargs,
            "self_attention_cache_update_index": self_attention_cache_update_index,
            "cross_attention_cache_update_index": cross_attention_cache_update_index,
            "use_causal_mask": None if use_causal_mask else False,
            "return_attention_scores": return_attention_scores or None,
        }
        given = {name: value for name, value in given.items() if value is not None}
        if self.causal and RUNNING.cache is not None:
            return self._decoding_step(inputs, encoder_sequence, **given)
        padding = padding_of(inputs, given.get(self.padding_name), given.pop("mask", None))
        if encoder_sequence is not None:
            given["encoder_sequence"] = encoder_sequence
        # Omit `training` while building a functional graph, so that Keras supplies it later.
        mode = {} if training is None else {"training": training}
        x = inputs
        if self.add_positions is not None:
            x = self.add_positions(x, mask=padding, **self._position_arguments(given))
            if not self.add_positions.position.acts_in_attention:
                given.pop("positions", None)
        x = x if self.embedding_norm is None else self.embedding_norm(x)
        x = self.dropout(x, **mode)
        caches = {name: given.pop(name) for name in _CACHES if name in given}
        for name, cache in caches.items():
            arguments.shape(name, cache.shape[:2], batch=None, num_layers=self.num_layers)
        extras = []
        for index, block in enumerate(self.blocks):
            own_caches = {name: cache[:, index] for name, cache in caches.items()}
            outputs = block(x, **{**given, self.padding_name: padding}, **own_caches, **mode)
            x, *rest = outputs if isinstance(outputs, tuple) else (outputs,)
            extras.append(rest)
        x = x if self.norm is None else self.norm(x)
        stacked = [ops.stack(parts, axis=1) for parts in zip(*extras, strict=True)]
        return (x, *stacked) if stacked else x

    def decode(self, *args: Any, **kwargs: Any) -> Tensor:
        """As `TransformerDecoder.decode`, through the whole stack, positions included."""
        if not self.causal:
            raise ValueError("Only a stack with `causal=True` can decode.")
        return super().decode(*args, **kwargs)

    def _position_arguments(self, given: dict[str, Any]) -> dict[str, Any]:
        if _CACHES[0] in given and "positions" not in given:
            raise ValueError(
                "This stack adds positions to its inputs, so with a cache it needs the "
                "`positions` of the new tokens."
            )
        return {name: given[name] for name in ("positions", "segment_ids") if name in given}

    def _decoding_step(self, x: Tensor, source: Tensor | None, **given: Any) -> Tensor:
        """`call` during `decode`, without Keras's `__call__`, which is slow for an eager step."""
        refuse_while_decoding(**{k: v for k, v in given.items() if not k.endswith("padding_mask")})
        assert RUNNING.cache is not None
        if self.add_positions is not None:
            x = self.add_positions.call(x, positions=RUNNING.cache.positions)
        x = x if self.embedding_norm is None else self.embedding_norm.call(x)
        for block in self.blocks:
            x = block.decode(x, RUNNING.cache, source, RUNNING.source_padding)
        return x if self.norm is None else self.norm.call(x)

    @property
    def padding_name(self) -> str:
        return "decoder_padding_mask" if self.causal else "padding_mask"

    def __call__(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
        # The blocks' arguments, in their order, become keywords.
        names = self.blocks[0].call_signature_parameters[1:]
        return super().__call__(inputs, **dict(zip(names, args, strict=False)), **kwargs)

    def compute_output_shape(self, inputs_shape: Shape) -> Shape:
        return inputs_shape

    def compute_output_spec(self, inputs: Tensor, **kwargs: Any) -> Any:
        given = {name: value for name, value in kwargs.items() if value is not None}
        for name in set(_CACHES) & set(given):
            given[name] = keras.KerasTensor((inputs.shape[0], *given[name].shape[2:]))
        x, *rest = keras.tree.flatten(self.blocks[0].compute_output_spec(inputs, **given))
        if (padding := given.get(self.padding_name, given.get("mask"))) is not None:
            set_mask(x, keras.KerasTensor(padding.shape, "bool"))
        shapes = [(y.shape[0], self.num_layers, *y.shape[1:]) for y in rest]
        return (x, *(keras.KerasTensor(shape, x.dtype) for shape in shapes)) if rest else x

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            **self.options.get_config(),
            "num_layers": self.num_layers,
            "causal": self.causal,
            "embedding_norm": self.embedding_norm is not None,
            "position": serialize_shared(self.position),
        }
