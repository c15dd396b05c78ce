from dataclasses import replace
from typing import Any

from keras_pe import arguments
from keras_pe.layers.base import register
from keras_pe.layers.embeddings.masked_lm_head import MaskedLMHead
from keras_pe.models.architecture import Architecture
from keras_pe.models.cloning import cloneable
from keras_pe.models.encoder_model import EncoderModel
from keras_pe.models.parts import own_head
from keras_pe.models.transformer_model import Parts


@register
class MaskedLM(EncoderModel):
    """An encoder and a `MaskedLMHead`: logits `(batch, length, vocabulary)`.

    `keras_pe.training.mask_tokens` makes its inputs and labels. A token counts in the loss and in
    metrics unless it is padding or its label is -100.

    Args:
        head: Replaces the output layer: a layer from vectors to logits.
        **kwargs: The others are described in `EncoderModel`.

    Example:

    >>> model = pe.models.MaskedLM(50, 2, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> ids, labels = pe.training.mask_tokens([[5, 7, 4, 0]], mask_token_id=3, vocabulary_size=50)
    >>> model.compile("adam")
    >>> history = model.fit(ids, labels, verbose=0)
    """

    _labels_are_classes = True

    @cloneable
    def __init__(
        self,
        vocabulary_size: int | None,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        dropout: float = 0.1,
        position: Any = "sine",
        *,
        embedding: Any = None,
        encoder: Any = None,
        head: Any = None,
        **kwargs: Any,
    ) -> None:
        a = Architecture.take_from(
            kwargs, vocabulary_size, num_layers, num_heads, hidden_dim, intermediate_dim, dropout
        )
        # An untied head has a kernel of its own, so the token table needs no second one.
        side, given = self._side(
            replace(a, tie_output=True), position, embedding, encoder, kwargs.get("dtype")
        )
        head = given["head"] = own_head(head)
        if head is None:
            is_tied = a.tie_output and "reverse" in side.embedding.call_signature_parameters
            if a.tie_output and not is_tied:
                allowed = "False, unless `embedding` can be called with `reverse=True`"
                arguments.refuse("tie_output", a.tie_output, allowed)
            head = MaskedLMHead(
                a.vocabulary_size,
                side.embedding if is_tied else None,
                intermediate_activation=a.blocks.activation,
                layer_norm_epsilon=a.blocks.layer_norm_epsilon,
                dtype=kwargs.get("dtype"),
                name="head",
            )
        super().__init__(a, Parts([side], head, given), **kwargs)
