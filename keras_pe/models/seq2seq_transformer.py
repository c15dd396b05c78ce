from typing import Any

import keras

from keras_pe import arguments
from keras_pe.backend import Tensor
from keras_pe.generation.prompts import array_sources, target_prompts, token_rows
from keras_pe.layers.base import register
from keras_pe.layers.blocks.stack import TransformerStack
from keras_pe.layers.embeddings.token_embedding import TokenEmbedding
from keras_pe.models.architecture import Architecture
from keras_pe.models.cloning import cloneable
from keras_pe.models.generative_model import GenerativeModel, check_rows
from keras_pe.models.layout import check_splits
from keras_pe.models.parts import own_embedding, token_table
from keras_pe.models.side import Side
from keras_pe.models.transformer_model import Parts


@register
class Seq2SeqTransformer(GenerativeModel):
    """The encoder-decoder of "Attention Is All You Need".

    It maps `{"encoder_token_ids", "decoder_token_ids"}` to logits `(batch, length, vocabulary)`.
    The dict may also hold `padding_mask`, `segment_ids` and `positions` for either side, each
    with the prefix `encoder_` or `decoder_`.

    Args:
        position: A scheme's name or layer, or None; or a pair of these, for the encoder and the
            decoder. One layer is shared by both stacks.
        source_vocabulary_size: Gives the source a token table of its own. By default one table
            serves source, target and output.
        num_decoder_layers: Number of decoder blocks. Default: `num_layers`.
        source_embedding: A Keras model from anything to `(batch, length, hidden_dim)`, whose mask
            is used. The source is then named `encoder_inputs`.
        embedding: Replaces the token table: a layer from token ids to vectors, each on its own.
        encoder: Replaces the first stack: a `TransformerStack`.
        decoder: Replaces the second stack: a causal `TransformerStack`.
        head: Replaces the output layer: a layer from vectors to logits.
        **kwargs: The others, like the sizes, are described in `Architecture`.

    Example:

    >>> model = pe.models.Seq2SeqTransformer(20, 1, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> source, target = np.array([[5, 6, 7]]), np.array([[1, 7, 6, 5, 2]])
    >>> model.compile("adam")
    >>> inputs = {"encoder_token_ids": source, "decoder_token_ids": target[:, :-1]}
    >>> history = model.fit(inputs, target[:, 1:], verbose=0)
    >>> model.generate(source, max_new_tokens=4, end_token_id=None).shape
    (1, 4)
    """

    @cloneable
    def __init__(
        self,
        vocabulary_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        dropout: float = 0.1,
        position: Any = "sine",
        source_vocabulary_size: int | None = None,
        *,
        num_decoder_layers: int | None = None,
        source_embedding: Any = None,
        embedding: Any = None,
        encoder: Any = None,
        decoder: Any = None,
        head: Any = None,
        **kwargs: Any,
    ) -> None:
        a = Architecture.take_from(
            kwargs, vocabulary_size, num_layers, num_heads, hidden_dim, intermediate_dim, dropout
        )
        dtype = kwargs.get("dtype")
        embedding, head, given = self._target_layers(a, embedding, head, dtype)
        arguments.integer("start_token_id", a.start_token_id, 0, a.vocabulary_size - 1)
        depth = arguments.optional_integer("num_decoder_layers", num_decoder_layers)
        size = arguments.optional_integer(
            "source_vocabulary_size", source_vocabulary_size, (a.pad_token_id or 0) + 1
        )
        check_splits(source_vocabulary_size=size)
        given |= {"source_vocabulary_size": size, "num_decoder_layers": depth}
        if (front := own_embedding("source_embedding", source_embedding)) is not None:
            given["source_embedding"] = front
            if size is not None:
                arguments.refuse("source_vocabulary_size", size, "None beside `source_embedding`")
        elif size is not None:
            front = token_table(a, dtype, size, "source_embedding")

        is_pair = isinstance(position, list | tuple) and len(position) == 2
        first, second = position if is_pair else (position, position)
        front = embedding if front is None else front
        source = Side.make("encoder", "encoder_", a, front, first, encoder, dtype)
        if isinstance(position, dict) and encoder is None:
            second = source.stack.position
        layers = depth or a.num_layers
        target = Side.make(
            "decoder", "decoder_", a, embedding, second, decoder, dtype, num_layers=layers
        )
        super().__init__(a, Parts([source, target], head, given), **kwargs)

    @classmethod
    def _draw(cls, parts: Parts, inputs: dict[str, Any], dtype: Any) -> Tensor:
        source, target = parts.sides
        encoded, mask, segments = source(inputs)
        hidden, _, _ = target(
            inputs,
            encoder_sequence=encoded,
            encoder_padding_mask=mask,
            encoder_segment_ids=segments,
        )
        return cls._draw_head(parts, hidden)

    @property
    def encoder(self) -> TransformerStack:
        return self._parts.sides[0].stack

    @property
    def source_embedding(self) -> keras.Layer:
        return self._parts.sides[0].embedding

    @property
    def source_vocabulary_size(self) -> int | None:
        return self._parts.arguments["source_vocabulary_size"]

    def encode(self, sources: Any, mask: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The encoder's output and its mask. This is the `encode` of the model's `Generator`.

        `sources` is the source, or a dict of it and its optional inputs, named as for `fit`.
        """
        side = self._parts.sides[0]
        is_named = isinstance(sources, dict) and side.input_name in sources
        inputs = sources if is_named else {side.input_name: sources}
        encoded, mask, _ = side(
            inputs if mask is None else {"encoder_padding_mask": mask, **inputs}
        )
        return encoded, mask

    def _source_settings(self) -> dict[str, Any]:
        return {"encode": self.encode, "pad_sources": self._pads_sources}

    @property
    def _pads_sources(self) -> bool:
        """Whether the scheduler may change the padding of sources.

        It may not for a grid, where each token has a fixed place, or for a caller's embedding,
        which might read the padding.
        """
        scheme, has_table = self.encoder.position, isinstance(self.source_embedding, TokenEmbedding)
        return has_table and (scheme is None or scheme.fixed_length is None)

    def _prompts(self, token_ids: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        (source, target), pad = self._parts.sides, self.architecture.pad_token_id
        given = {
            f"encoder_{n}": options.pop(n, None)
            for n in ("padding_mask", "positions", "token_type_ids")
        }
        if isinstance(token_ids, dict) and source.input_name in token_ids:
            for name in token_ids:
                arguments.choice("input name", name, [source.input_name, *given])
            token_ids, given = token_ids[source.input_name], given | token_ids
            del given[source.input_name]
        given = source.with_exact_times({k: v for k, v in given.items() if v is not None})
        sources: Any = None
        if source.reads_tokens:
            mask, positions = given.get("encoder_padding_mask"), given.get("encoder_positions")
            sources = check_rows(source, token_rows("token_ids", token_ids, pad, mask, positions))
        if not self._pads_sources or set(given) - {"encoder_padding_mask"}:
            if isinstance(self.input[source.input_name], list | tuple):
                token_ids = tuple(token_ids)  # A tuple holds inputs, and a list holds rows.
            named = {source.input_name: token_ids, **given}
            sources = array_sources(named if given else token_ids, pad, source.reads_tokens)

        start = self.architecture.start_token_id
        prompts = target_prompts(options.pop("prefix", None), len(sources), start, pad)
        return check_rows(target, prompts), sources
