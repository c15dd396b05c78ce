from types import SimpleNamespace
from typing import Any

from keras_pe.backend import Tensor
from keras_pe.generation.prompts import token_rows
from keras_pe.layers.base import register
from keras_pe.layers.positions.registry import serialize_scheme
from keras_pe.models.architecture import Architecture
from keras_pe.models.generative_model import GenerativeModel
from keras_pe.models.stack import Stack
from keras_pe.models.transformer_model import padding_mask, token_embedding


@register
class CausalLM(GenerativeModel):
    """A decoder-only language model.

    It maps token ids to next-token logits `(batch, length, vocabulary)`. In place of the ids it
    takes a dict of `token_ids` and, if wanted, `padding_mask` and `segment_ids`.

    Args:
        position: A scheme's name or layer, or None.
        **kwargs: The others, like the sizes, are described in `Architecture`.

    Example:

    >>> model = pe.models.CausalLM(50, 2, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> model.generate([[1, 8, 9], [1, 4]], max_new_tokens=5, end_token_id=None).shape
    (2, 5)
    """

    def __init__(
        self,
        vocabulary_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        dropout: float = 0.0,
        position: Any = "rotary",
        **kwargs: Any,
    ) -> None:
        a = Architecture.take_from(
            kwargs, vocabulary_size, num_layers, num_heads, hidden_dim, intermediate_dim, dropout
        )
        decoder = Stack("decoder", a, token_embedding(a, kwargs), position, causal=True)
        super().__init__(a, SimpleNamespace(decoder=decoder), **kwargs)

    @staticmethod
    def _forward(
        architecture: Architecture, parts: Any, inputs: dict[str, Tensor], training: bool | None
    ) -> Tensor:
        mask = padding_mask(architecture, inputs)
        hidden = parts.decoder(inputs["token_ids"], mask, inputs.get("segment_ids"), training)
        return parts.decoder.embedding(hidden, reverse=True)

    def _prompts(self, token_ids: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        mask = options.pop("padding_mask", None)
        prompts = token_rows("token_ids", token_ids, self.architecture.pad_token_id, mask)
        self.decoder.check(prompts)
        return prompts, None

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "position": serialize_scheme(self.decoder.position)}
