"""Embeddings, positions and blocks: the part that every reference model is made of."""

from typing import Any

import keras
import numpy as np

from keras_pe.backend import Tensor
from keras_pe.layers import AddPositions, PositionEmbedding, TransformerDecoder, TransformerEncoder
from keras_pe.layers.attention.cache import DecodingCache
from keras_pe.layers.blocks.dropout import Dropout
from keras_pe.layers.embeddings.token_embedding import TokenEmbedding
from keras_pe.layers.positions.registry import ATTENTION_NAMES, EMBEDDING_NAMES, get_scheme
from keras_pe.layers.ranges import check_indices
from keras_pe.layers.sublayers import built_norm
from keras_pe.models.architecture import Architecture


class Stack:
    """The layers of an encoder or a decoder. It is not a layer: they are the model's own."""

    def __init__(
        self,
        name: str,
        architecture: Architecture,
        embedding: TokenEmbedding,
        position: Any,
        causal: bool,
    ) -> None:
        a, dtype = architecture, embedding.dtype_policy
        self.embedding, self.causal = embedding, causal
        options = {"dtype": dtype, "name": f"{name}_position"}
        if isinstance(position, str) and position == "learned":
            # Of the size of the scaled token vectors, or it takes long to have any effect.
            options["initializer"] = keras.initializers.RandomNormal(stddev=0.5)
        self.position = scheme = get_scheme(
            position,
            EMBEDDING_NAMES + ATTENTION_NAMES,
            causal=causal,
            max_length=a.max_length,
            **options,
        )
        self.add_positions = None
        if scheme is not None and (scheme.acts_on_embeddings or not scheme.acts_in_attention):
            self.add_positions = AddPositions(scheme, dtype=dtype, name=f"{name}_add_positions")
        self.dropout = Dropout(a.dropout, dtype=dtype, name=f"{name}_dropout")
        self.blocks = [
            (TransformerDecoder if causal else TransformerEncoder)(
                **a.block_arguments(),
                position=scheme if scheme is not None and scheme.acts_in_attention else None,
                dtype=dtype,
                name=f"{name}_{index}",
            )
            for index in range(a.num_layers)
        ]
        self.norm = None
        if a.normalize_first:
            common = {"epsilon": a.layer_norm_epsilon, "dtype": dtype, "name": f"{name}_norm"}
            self.norm = built_norm(a.normalization, a.use_bias, a.hidden_dim, **common)

    @property
    def max_length(self) -> int | None:
        if isinstance(self.position, PositionEmbedding):
            return self.position.sequence_length
        return None if self.position is None else self.position.fixed_length

    def check(self, rows: list[np.ndarray]) -> None:
        """Refuses unpadded rows of ids that a compiled graph could only turn into NaN."""
        size, longest = self.embedding.table.input_dim, max(map(len, rows), default=0)
        check_indices(np.concatenate([[0], *rows]), size, "token id", "the vocabulary size")
        if self.max_length is not None and longest > self.max_length:
            raise ValueError(
                f"The position table holds {self.max_length} tokens. Received a row of {longest}."
            )

    def __call__(
        self,
        token_ids: Tensor,
        mask: Tensor | None,
        segment_ids: Tensor | None = None,
        training: bool | None = None,
        **cross: Any,
    ) -> Tensor:
        # Left out of a graph being drawn, so that its caller can fill it in.
        mode = {} if training is None else {"training": training}
        x = self.embedding(token_ids)  # (batch, length, hidden_dim)
        if self.add_positions is not None:
            x = self.add_positions(x, segment_ids=segment_ids, mask=mask)
        x = self.dropout(x, **mode)
        padding = {"decoder_padding_mask" if self.causal else "padding_mask": mask}
        for block in self.blocks:
            x = block(x, **padding, segment_ids=segment_ids, **cross, **mode)
        return x if self.norm is None else self.norm(x)

    def decode(self, token_ids: Tensor, cache: DecodingCache, *source: Tensor) -> Tensor:
        x = self.embedding.call(token_ids)
        if self.add_positions is not None:
            x = self.add_positions.call(x, positions=cache.positions)
        for block in self.blocks:
            x = block.decode(x, cache, *source)
        return x if self.norm is None else self.norm.call(x)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.embedding.call(hidden, reverse=True)
