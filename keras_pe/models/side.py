"""One sequence that a model reads: its embedding and its stack."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras

from keras_pe import arguments
from keras_pe.backend import Tensor
from keras_pe.keras_compat.layers import replace_sublayers
from keras_pe.layers.blocks.stack import TransformerStack
from keras_pe.layers.positions import timestamps
from keras_pe.layers.sharing import deserialize_shared
from keras_pe.models.architecture import Architecture
from keras_pe.models.sequence_layout import SequenceLayout

OPTIONAL_INPUTS = ("padding_mask", "segment_ids", "positions", "token_type_ids")
_STACK_PARTS = ("add_positions", "embedding_norm", "dropout", "norm")


@dataclass
class Side:
    """The encoder or the decoder of a model. It is not a layer: its layers are the model's own."""

    role: str  #: `"encoder"` or `"decoder"`.
    prefix: str  #: Of the names of its inputs.
    embedding: keras.Layer
    layout: SequenceLayout
    stack: TransformerStack
    reads_tokens: bool
    #: A stack that the model made is drawn block by block, so that `get_layer` finds the blocks.
    is_inline: bool

    @classmethod
    def make(
        cls,
        role: str,
        prefix: str,
        architecture: Architecture,
        embedding: keras.Layer,
        position: Any,
        stack: Any,
        dtype: Any,
        **overrides: Any,
    ) -> "Side":
        """`stack` is the caller's own, or None."""
        causal, stack = role == "decoder", deserialize_shared(stack)
        is_inline = stack is None
        if is_inline:
            options = {**architecture.stack_arguments(position), **overrides}
            stack = TransformerStack(**options, causal=causal, dtype=dtype, name=role)
        elif not isinstance(stack, TransformerStack) or stack.causal != causal:
            arguments.refuse(role, stack, f"a TransformerStack with causal={causal}")
        reads_tokens = causal or not isinstance(embedding, keras.Model)
        pad = architecture.pad_token_id if reads_tokens else None
        starts_with_pad = prefix == "decoder_" and pad == architecture.start_token_id
        layout = SequenceLayout(pad, starts_with_pad, dtype=dtype, name=f"{role}_layout")
        return cls(role, prefix, embedding, layout, stack, reads_tokens, is_inline)

    @property
    def input_name(self) -> str:
        return self.prefix + ("token_ids" if self.reads_tokens else "inputs")

    def new_input(self) -> Any:
        """The symbolic input of the graph: token ids, or whatever the embedding model takes."""
        if self.reads_tokens:
            return keras.Input((None,), dtype="int32", name=self.input_name)
        is_sequential = isinstance(self.embedding, keras.Sequential)
        like = self.embedding.inputs[0] if is_sequential else self.embedding.input

        def copy(path: tuple[Any, ...], x: keras.KerasTensor) -> keras.KerasTensor:
            name = path[0] if isinstance(like, dict) and not self.prefix else self.input_name
            name = "_".join(map(str, (name, *path[name != self.input_name :])))
            return keras.Input(x.shape[1:], dtype=x.dtype, name=name)

        copies = [copy(*item) for item in keras.tree.flatten_with_path(like)]
        return keras.tree.pack_sequence_as(like, copies)

    def optional_inputs(self, inputs: dict[str, Any]) -> dict[str, Tensor]:
        """This side's masks, segment ids and positions among a model's inputs."""
        return {n: inputs[self.prefix + n] for n in OPTIONAL_INPUTS if self.prefix + n in inputs}

    def with_exact_times(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """A model's inputs, with this side's timestamps split so that 32 bits keep them exact."""
        name, scheme = self.prefix + "positions", self.stack.position
        if name not in inputs or scheme is None or scheme.time_unit is None:
            return inputs
        return {**inputs, name: timestamps.before_narrowing(inputs[name])}

    def __call__(self, inputs: dict[str, Any], **cross: Any) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden states, `(batch, length, hidden_dim)`, their mask and their segment ids."""
        main = inputs[self.input_name]
        x = None if self.reads_tokens else self.embedding(main)
        mask, segments, positions, types = self.layout(
            main if self.reads_tokens else x, **self.optional_inputs(inputs)
        )
        if self.reads_tokens:
            x = self.embedding(main, **{"token_type_ids": types} if self.num_token_types else {})
        given = {self.stack.padding_name: mask, "segment_ids": segments}
        if self.stack.position is not None:
            given["positions"] = positions
        run = self.stack.call if self.is_inline else self.stack
        hidden, self.stack.built = run(x, **given, **cross), True
        return hidden, mask, segments

    def check_width(self, width: int) -> None:
        if not self.reads_tokens:
            shape = self.embedding.outputs[0].shape
            name = f"{self.embedding.name}(...)"
            arguments.shape(name, shape, batch=None, length=None, hidden_dim=width)

    @property
    def vocabulary_size(self) -> int | None:
        """That of the token table, where the embedding has one of the usual kinds."""
        return getattr(self.embedding, "input_dim", None)

    @property
    def num_token_types(self) -> int | None:
        return getattr(self.embedding, "num_token_types", None)

    def cloned(self, clone: Callable[[keras.Layer], keras.Layer]) -> "Side":
        """The same side, made of the layers that `clone` gives for these."""
        old = self.stack
        if self.is_inline:
            blocks = list(map(clone, old.blocks))
            parts = {name: getattr(old, name) for name in _STACK_PARTS}
            parts = {name: None if x is None else clone(x) for name, x in parts.items()}
            position = (parts["add_positions"] or blocks[0]).position
            options: dict[str, Any] = {**vars(old.options), "position": None}
            stack = TransformerStack(old.num_layers, **options, causal=old.causal, name=old.name)
            replace_sublayers(stack, position=position, blocks=blocks, **parts)
            stack.built = True
        else:
            stack = clone(old)
        return replace(
            self, embedding=clone(self.embedding), layout=clone(self.layout), stack=stack
        )
