from typing import Any

from keras_pe.backend import Tensor
from keras_pe.generation.prompts import token_rows
from keras_pe.layers.base import register
from keras_pe.models.architecture import Architecture
from keras_pe.models.cloning import cloneable
from keras_pe.models.generative_model import GenerativeModel, check_rows
from keras_pe.models.parts import check_no_scheme_beside
from keras_pe.models.side import Side
from keras_pe.models.transformer_model import Parts


@register
class CausalLM(GenerativeModel):
    """A decoder-only language model.

    It maps token ids to next-token logits `(batch, length, vocabulary)`. In place of the ids it
    takes a dict of `token_ids` and, if wanted, `padding_mask`, `segment_ids` and `positions`.

    Args:
        position: A scheme's name or layer, or None.
        embedding: Replaces the token table: a layer from token ids to vectors, each on its own.
        decoder: Replaces the stack: a causal `TransformerStack`.
        head: Replaces the output layer: a layer from vectors to logits.
        **kwargs: The others, like the sizes, are described in `Architecture`.

    Example:

    >>> model = pe.models.CausalLM(50, 2, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> model.generate([[1, 8, 9], [1, 4]], max_new_tokens=5, end_token_id=None).shape
    (2, 5)
    """

    @cloneable
    def __init__(
        self,
        vocabulary_size: int,
        num_layers: int,
        num_heads: int,
        hidden_dim: int,
        intermediate_dim: int,
        dropout: float = 0.0,
        position: Any = "rotary",
        *,
        embedding: Any = None,
        decoder: Any = None,
        head: Any = None,
        **kwargs: Any,
    ) -> None:
        a = Architecture.take_from(
            kwargs, vocabulary_size, num_layers, num_heads, hidden_dim, intermediate_dim, dropout
        )
        embedding, head, given = self._target_layers(a, embedding, head, kwargs.get("dtype"))
        check_no_scheme_beside("decoder", decoder, position, "rotary")
        side = Side.make("decoder", "", a, embedding, position, decoder, kwargs.get("dtype"))
        super().__init__(a, Parts([side], head, given), **kwargs)

    @classmethod
    def _draw(cls, parts: Parts, inputs: dict[str, Any], dtype: Any) -> Tensor:
        hidden, _, _ = parts.sides[0](inputs)
        return cls._draw_head(parts, hidden)

    def _prompts(self, token_ids: Any, options: dict[str, Any]) -> tuple[Any, Any]:
        a = self.architecture
        mask, positions = options.pop("padding_mask", None), options.pop("positions", None)
        pad_is_token = a.pad_token_id in (a.start_token_id, *a.end_token_ids)
        prompts = token_rows("token_ids", token_ids, a.pad_token_id, mask, positions, pad_is_token)
        return check_rows(self._parts.sides[0], prompts), None
