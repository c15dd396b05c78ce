from types import SimpleNamespace
from typing import Any

import numpy as np

from keras_pe import arguments
from keras_pe.backend import Tensor
from keras_pe.generation.prompts import Rows, token_rows
from keras_pe.layers.base import register
from keras_pe.layers.embeddings.token_embedding import TokenEmbedding
from keras_pe.layers.positions.registry import serialize_scheme
from keras_pe.models.architecture import Architecture
from keras_pe.models.generative_model import GenerativeModel
from keras_pe.models.layout import check_splits
from keras_pe.models.stack import Stack
from keras_pe.models.transformer_model import padding_mask, token_embedding


@register
class Seq2SeqTransformer(GenerativeModel):
    """The encoder-decoder of "Attention Is All You Need".

    It maps `{"encoder_token_ids", "decoder_token_ids"}` to logits `(batch, length, vocabulary)`.
    The dict may also hold `encoder_padding_mask`, `decoder_padding_mask`, `encoder_segment_ids`
    and `decoder_segment_ids`.

    Args:
        position: A scheme's name or layer, or None; or a pair of these, for the encoder and the
            decoder. One layer is shared by both stacks.
        source_vocabulary_size: Gives the source a token table of its own. By default one table
            serves source, target and output.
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

    _sides = ("encoder_", "decoder_")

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
        **kwargs: Any,
    ) -> None:
        a = Architecture.take_from(
            kwargs, vocabulary_size, num_layers, num_heads, hidden_dim, intermediate_dim, dropout
        )
        if a.start_token_id == a.pad_token_id or a.start_token_id >= a.vocabulary_size:
            arguments.refuse("start_token_id", a.start_token_id, "a token id other than the pad id")
        size = arguments.optional_integer(
            "source_vocabulary_size", source_vocabulary_size, (a.pad_token_id or 0) + 1
        )
        check_splits(source_vocabulary_size=size)
        source = target = token_embedding(a, kwargs)
        if size is not None:
            source = TokenEmbedding(
                size, a.hidden_dim, dtype=kwargs.get("dtype"), name="source_embedding"
            )
        paired = isinstance(position, list | tuple) and len(position) == 2
        encoder = Stack("encoder", a, source, position[0] if paired else position, causal=False)
        if not paired:
            position = (None, position if isinstance(position, str) else encoder.position)
        decoder = Stack("decoder", a, target, position[1], causal=True)
        super().__init__(a, SimpleNamespace(encoder=encoder, decoder=decoder), **kwargs)
        self.source_vocabulary_size = size

    @staticmethod
    def _forward(
        architecture: Architecture, parts: Any, inputs: dict[str, Tensor], training: bool | None
    ) -> Tensor:
        source_mask = padding_mask(architecture, inputs, "encoder_")
        source_segments = inputs.get("encoder_segment_ids")
        hidden = parts.decoder(
            inputs["decoder_token_ids"],
            padding_mask(architecture, inputs, "decoder_"),
            inputs.get("decoder_segment_ids"),
            training,
            encoder_sequence=parts.encoder(
                inputs["encoder_token_ids"], source_mask, source_segments, training
            ),
            encoder_padding_mask=source_mask,
            encoder_segment_ids=source_segments,
        )
        return parts.decoder.embedding(hidden, reverse=True)

    @property
    def encoder(self) -> Stack:
        return self._parts.encoder

    def _encode(self, token_ids: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return self.encoder(token_ids, mask), mask

    def _prompts(self, token_ids: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        pad = self.architecture.pad_token_id
        sources = token_rows("token_ids", token_ids, pad, options.pop("padding_mask", None))
        self.encoder.check(sources)
        prefix = options.pop("prefix", None)
        prefixes = token_rows("prefix", [[]] * len(sources) if prefix is None else prefix, pad)
        if len(prefixes) != len(sources):
            raise ValueError(f"`prefix` has {len(prefixes)} rows for {len(sources)} sources.")
        prompts = Rows(np.insert(row, 0, self.architecture.start_token_id) for row in prefixes)
        self.decoder.check(prompts)
        return prompts, sources

    def get_config(self) -> dict[str, Any]:
        schemes = [serialize_scheme(stack.position) for stack in (self.encoder, self.decoder)]
        return {
            **super().get_config(),
            "position": schemes[0] if self.encoder.position is self.decoder.position else schemes,
            "source_vocabulary_size": self.source_vocabulary_size,
        }
