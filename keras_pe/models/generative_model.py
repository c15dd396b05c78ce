"""What the two models that predict tokens share: label masking and generation."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Tensor
from keras_pe.generation import Generator
from keras_pe.layers.masks import with_mask
from keras_pe.models.architecture import Architecture
from keras_pe.models.stack import Stack
from keras_pe.models.transformer_model import TransformerModel, padding_mask


class GenerativeModel(TransformerModel):
    """Base class of `Seq2SeqTransformer` and `CausalLM`.

    In `fit` and `evaluate` a step counts unless its input or its label is padding. The last step
    of a packed segment counts only if its label is the end token.
    """

    def __init__(self, architecture: Architecture, parts: Any, **kwargs: Any) -> None:
        last = architecture.vocabulary_size - 1
        arguments.optional_integer("end_token_id", architecture.end_token_id, 0, last)
        super().__init__(architecture, parts, **kwargs)

    @property
    def decoder(self) -> Stack:
        return self._parts.decoder

    @cached_property
    def generator(self) -> Generator:
        """The decoding loop of this model, which keeps its compiled functions."""
        return Generator(
            self,
            self.decoder.decode,
            head=self.decoder.logits,
            encode=self._encode if len(self._sides) > 1 else None,
            pad_token_id=self.architecture.pad_token_id,
            end_token_id=self.architecture.end_token_id,
            max_length=self.decoder.max_length,
        )

    def generate(
        self, token_ids: Any, max_new_tokens: Any = 32, num_beams: int = 1, **options: Any
    ) -> Any:
        """Continues prompts, or translates sources.

        Args:
            token_ids: An array padded on either side, or lists of unequal length.
            max_new_tokens: The most tokens to add: one number, or one per row.
            num_beams: Above 1, beam search.
            **options: The other `SearchOptions`; `padding_mask`, to use in place of the pad id;
                and for `Seq2SeqTransformer`, `prefix`, the forced first tokens of each target.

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

    def _counted(self, x: Any, y: Tensor, logits: Tensor) -> Tensor:
        if x is None or y is None:
            return logits
        inputs, side, a = self._named(x), self._sides[-1], self.architecture
        ids, labels = inputs[f"{side}token_ids"], ops.convert_to_tensor(y)
        if len(labels.shape) == 3:
            labels = labels[..., 0] if labels.shape[-1] == 1 else ops.argmax(labels, axis=-1)
        arguments.shape("labels", labels.shape, batch=ids.shape[0], length=ids.shape[1])
        real = padding_mask(a, inputs, side)
        real = ops.ones_like(ids, "bool") if real is None else ops.cast(real, "bool")
        skipped = _is(labels, a.pad_token_id)
        if f"{side}padding_mask" in inputs:
            # Any id may be real or a filler here, so the next input tells which a label is.
            shifted = ops.equal(labels, _next(ids, labels))
            skipped = ops.where(shifted, ~_next(real, ~skipped), skipped)
        segments = inputs.get(f"{side}segment_ids")
        if segments is not None:
            skipped = skipped | ops.not_equal(segments, _next(segments, segments))
        ends = _is(labels, a.end_token_id) & ~_is(ids, a.end_token_id)
        return with_mask(logits, real & (ends | ~skipped))


def _is(ids: Tensor, token: int | None) -> Tensor:
    return ops.zeros_like(ids, "bool") if token is None else ops.equal(ids, token)


def _next(values: Tensor, last: Tensor) -> Tensor:
    """Each step's successor in `values`. The final step takes its own entry of `last`."""
    return ops.concatenate([values[:, 1:], ops.cast(last[:, -1:], values.dtype)], axis=1)
