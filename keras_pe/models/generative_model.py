"""What the two models that predict tokens share: label masking and generation."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Tensor
from keras_pe.generation import Generator
from keras_pe.generation.prompts import Rows
from keras_pe.layers.attention.cache import DecodingCache
from keras_pe.layers.blocks.stack import TransformerStack
from keras_pe.layers.checks import check_indices
from keras_pe.layers.embeddings.token_embedding import TokenEmbedding
from keras_pe.models.architecture import Architecture
from keras_pe.models.batch_checks import check_length
from keras_pe.models.parts import own_embedding, own_head, token_table
from keras_pe.models.side import Side
from keras_pe.models.transformer_model import Parts, TransformerModel


class GenerativeModel(TransformerModel):
    """Base class of `Seq2SeqTransformer` and `CausalLM`.

    In `fit` and `evaluate` a step counts unless its input or its label is padding, or its label
    is -100. The last step of a packed segment counts only if its label is an end token.
    """

    _labels_are_classes = True

    @staticmethod
    def _target_layers(
        architecture: Architecture, embedding: Any, head: Any, dtype: Any
    ) -> tuple[keras.Layer, keras.Layer | None, dict[str, Any]]:
        """The target's embedding and head, and those of the two that the caller gave."""
        size = arguments.integer("vocabulary_size", architecture.vocabulary_size)
        for token in architecture.end_token_ids:
            arguments.integer("end_token_id", token, 0, size - 1)
        embedding, head = own_embedding("embedding", embedding, decodes=True), own_head(head)
        given = {k: v for k, v in {"embedding": embedding, "head": head}.items() if v is not None}
        if architecture.output_bias and given:
            arguments.refuse("output_bias", True, f"left out beside `{next(iter(given))}`")
        if embedding is None:
            embedding = token_table(architecture, dtype)
        elif head is None and "reverse" not in embedding.call_signature_parameters:
            head = keras.layers.Dense(size, dtype=dtype, name="head")
        return embedding, head, given

    @staticmethod
    def _draw_head(parts: Parts, hidden: Tensor) -> Tensor:
        embedding, head = parts.sides[-1].embedding, parts.head
        return embedding(hidden, reverse=True) if head is None else head(hidden)

    @property
    def decoder(self) -> TransformerStack:
        return self._parts.sides[-1].stack

    def decode(self, token_ids: Tensor, cache: DecodingCache, *source: Tensor) -> Tensor:
        """The `step` of this model's `Generator`."""
        return self.decoder.decode(_apply(self.embedding, token_ids), cache, *source)

    def logits(self, hidden: Tensor) -> Tensor:
        """The `head` of this model's `Generator`."""
        if self.head is None:
            return _apply(self.embedding, hidden, reverse=True)
        return self.head(hidden)

    @cached_property
    def generator(self) -> Generator:
        """The decoding loop of this model, which keeps its compiled functions."""
        if self.decoder.position is not None and self.decoder.position.takes_timestamps:
            raise ValueError(
                "A decoder whose scheme has a `time_unit` cannot generate, since new tokens have "
                "no timestamps. Call the model, or its `decoder` with a cache, step by step."
            )
        return Generator(
            self,
            self.decode,
            self.logits,
            pad_token_id=self.architecture.pad_token_id,
            end_token_id=self.architecture.end_token_id,
            max_length=self.decoder.max_length,
            from_logits=True,
            **self._source_settings(),
        )

    def _source_settings(self) -> dict[str, Any]:
        """The arguments of `Generator` that concern the encoder."""
        return {}

    def generate(
        self, token_ids: Any, max_new_tokens: Any = 32, num_beams: int = 1, **options: Any
    ) -> Any:
        """Continues prompts, or translates sources.

        Args:
            token_ids: An array padded on either side, or lists of unequal length. For a model
                with `source_embedding`, what that takes, or a list with an array for each row.
            max_new_tokens: The most tokens to add: one number, or one per row.
            num_beams: Above 1, beam search.
            **options: The other `SearchOptions`; the `padding_mask` and `positions` of
                `token_ids`; and for `Seq2SeqTransformer`, `prefix`, the forced first tokens of
                each target.

        Returns:
            The new tokens only, `(batch, at most max_new_tokens)`, padded after the end token.
            `num_return_sequences` adds an axis after the batch; `return_scores` makes it a pair.
        """
        options.update(max_new_tokens=max_new_tokens, num_beams=num_beams)
        return self.generator.generate(*self._prompts(token_ids, options), **options)

    def stream(
        self, token_ids: Any, max_new_tokens: Any = 32, **options: Any
    ) -> Iterator[np.ndarray]:
        """As `generate` with one beam, but yields each step's `(batch,)` tokens as they come."""
        options.update(max_new_tokens=max_new_tokens)
        return self.generator.stream(*self._prompts(token_ids, options), **options)

    def _prompts(self, token_ids: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        """The prompts and sources for the generator. Takes the model's own out of `options`."""
        raise NotImplementedError

    def _real_steps(self, inputs: dict[str, Tensor], y: Tensor) -> Tensor:
        side, pad = self._parts.sides[-1], self.architecture.pad_token_id
        ids, labels, given = inputs[side.input_name], y, side.optional_inputs(inputs)
        if len(labels.shape) == 3:
            labels = labels[..., 0] if labels.shape[-1] == 1 else ops.argmax(labels, axis=-1)
        arguments.shape("labels", labels.shape, batch=ids.shape[0], length=ids.shape[1])
        real = side.layout.mask(ids, given.get("padding_mask"))
        real = ops.ones_like(ids, "bool") if real is None else ops.cast(real, "bool")
        skipped = _is_among(labels, () if pad is None else (pad,))
        if "padding_mask" in given:
            # Any id may be real or a filler here, so the next input tells which a label is.
            shifted = ops.equal(labels, _next(ids, labels))
            skipped = ops.where(shifted, ~_next(real, ~skipped), skipped)
        if (segments := given.get("segment_ids")) is not None:
            skipped = skipped | ops.not_equal(segments, _next(segments, segments))
        ends = self.architecture.end_token_ids
        return real & (~skipped | (_is_among(labels, ends) & ~_is_among(ids, ends)))


def check_rows(side: Side, rows: Rows) -> Rows:
    """Refuses unpadded rows of ids that a compiled graph could only turn into NaN."""
    if side.vocabulary_size is not None:
        ids = np.concatenate([[0], *rows])
        check_indices(ids, side.vocabulary_size, "token id", "the vocabulary size")
    if rows.positions is None:
        check_length(side, max(map(len, rows), default=0))
    elif side.stack.position is None:
        raise ValueError("`positions` needs a `position` scheme.")
    return rows


def _apply(embedding: keras.Layer, x: Tensor, **kwargs: Any) -> Tensor:
    """Our own table does without Keras's `__call__`, which is slow for an eager step."""
    return (embedding.call if isinstance(embedding, TokenEmbedding) else embedding)(x, **kwargs)


def _is_among(ids: Tensor, tokens: tuple[int, ...]) -> Tensor:
    found = ops.equal(ids, tokens[0]) if tokens else ops.zeros_like(ids, "bool")
    return found | _is_among(ids, tokens[1:]) if len(tokens) > 1 else found


def _next(values: Tensor, last: Tensor) -> Tensor:
    """Each step's successor in `values`. The final step takes its own entry of `last`."""
    return ops.concatenate([values[:, 1:], ops.cast(last[:, -1:], values.dtype)], axis=1)
