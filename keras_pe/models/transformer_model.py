"""The base class of the reference models: an embedding, stacks and a head, drawn as a graph."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_pe import arguments
from keras_pe.backend import Tensor, distribution
from keras_pe.keras_compat.callers import RunningClone, running_clone
from keras_pe.keras_compat.layers import (
    run_graph,
    set_own_policy,
    set_own_trainable,
    turn_off_remat,
)
from keras_pe.layers.checks import check_dense, exact_in_32_bits
from keras_pe.layers.composite import KeepsState
from keras_pe.layers.embeddings.pooling import MeanPooling, gather_steps
from keras_pe.layers.sharing import serialize_shared
from keras_pe.layers.whole_model import StoresWholeModel
from keras_pe.models.architecture import Architecture
from keras_pe.models.batch_checks import ChecksBatches, checking_arguments
from keras_pe.models.cloning import cloneable_subclass, copy_attributes, is_graph
from keras_pe.models.fusing import fusing_loss, is_fused
from keras_pe.models.scoring import ScoresLogits
from keras_pe.models.side import OPTIONAL_INPUTS, Side
from keras_pe.models.unpadding import PLAN, packed_inputs


@dataclass
class Parts:
    """The layers of a model by their roles. Keras tracks them through the graph alone."""

    sides: list[Side]
    head: Any  #: None reads the logits off the token table.
    #: The constructor's arguments beyond `Architecture` and `position`, such as replaced layers.
    arguments: dict[str, Any]


def _taking_data(method: Callable[..., Any]) -> Callable[..., Any]:
    return checking_arguments(distribution.any_batch_size(method))


class TransformerModel(ChecksBatches, ScoresLogits, KeepsState, StoresWholeModel, keras.Model):
    """A functional model that also takes masks, segment ids and positions in a dict.

    Those are not inputs of the graph, so plain calls and exports need none of them.
    """

    _optional_inputs: tuple[str, ...] = OPTIONAL_INPUTS
    #: Whether the head reads one vector for each row.
    _pools = False

    fit = _taking_data(keras.Model.fit)
    evaluate = _taking_data(keras.Model.evaluate)
    predict = _taking_data(keras.Model.predict)
    train_on_batch = _taking_data(keras.Model.train_on_batch)
    test_on_batch = _taking_data(keras.Model.test_on_batch)
    predict_on_batch = _taking_data(keras.Model.predict_on_batch)

    @distribution.numbering_rows
    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        with fusing_loss(self):
            return super().train_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with fusing_loss(self):
            return super().test_step(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cloneable_subclass(cls)

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if is_graph(args) and running_clone().rewires:
            return keras.Model(*args, **kwargs)  # Its parts would no longer describe its graph.
        return super().__new__(cls)

    def __init__(self, architecture: Architecture, parts: Parts, **kwargs: Any) -> None:
        for side in parts.sides:
            side.check_width(architecture.hidden_dim)
        if parts.head is not None and parts.arguments.get("head") is None:
            turn_off_remat(parts.head)  # It saves nothing, and fails in mixed precision on torch.
        inputs = {side.input_name: side.new_input() for side in parts.sides}
        outputs = self._draw(parts, inputs, kwargs.get("dtype"))
        graph_inputs = inputs if len(inputs) > 1 else inputs[parts.sides[0].input_name]
        self._init_graph(architecture, parts, graph_inputs, outputs, kwargs.get("name"))
        set_own_policy(self, keras.dtype_policies.get(kwargs.get("dtype")))
        if not kwargs.get("trainable", True):
            self.trainable = False
        self._apply_state(kwargs)

    @classmethod
    def _draw(cls, parts: Parts, inputs: dict[str, Any], dtype: Any) -> Tensor:
        """The symbolic outputs."""
        hidden, _, _ = parts.sides[0](inputs)
        return hidden if parts.head is None else parts.head(hidden)

    def _init_graph(
        self, architecture: Architecture, parts: Parts, inputs: Any, outputs: Tensor, name: Any
    ) -> None:
        super().__init__(inputs=inputs, outputs=outputs, name=name)
        self.architecture, self._parts = architecture, parts

    def _init_as_clone(self, cloning: RunningClone, inputs: Any, outputs: Any, name: str) -> None:
        original, clone = cloning.model, cloning.clone_layer
        old = original._parts
        given = {k: clone(v) if isinstance(v, keras.Layer) else v for k, v in old.arguments.items()}
        sides = [side.cloned(clone) for side in old.sides]
        parts = Parts(sides, None if old.head is None else clone(old.head), given)
        self._init_graph(replace(original.architecture), parts, inputs, outputs, name)
        set_own_policy(self, original.dtype_policy)
        set_own_trainable(self, original.trainable)
        copy_attributes(original, self, clone)

    @property
    def embedding(self) -> keras.Layer:
        """That of the target, in a model that also reads a source."""
        return self._parts.sides[-1].embedding

    @property
    def head(self) -> keras.Layer | None:
        """The output layer. None if the token table serves as one."""
        return self._parts.head

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(inputs, dict):
            inputs = {name: value for name, value in inputs.items() if value is not None}
        for value in inputs.values() if isinstance(inputs, dict) else [inputs]:
            check_dense(value)
        return super().__call__(inputs, *args, **kwargs)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Tensor:
        mode = {} if training is None else {"training": training}

        def forward(named: dict[str, Any]) -> Tensor:
            sides, plan = self._parts.sides, named.get(PLAN, {})
            for side, steps in zip(sides, plan["steps"], strict=True) if plan else ():
                named = named | packed_inputs(side, named, steps)
            given = {id(side.layout): side.optional_inputs(named) for side in sides}

            def run(operation: keras.Operation, *args: Any, **kwargs: Any) -> Any:
                if is_fused(self) and operation is self.embedding and kwargs.get("reverse"):
                    return args[0]
                if plan and isinstance(operation, MeanPooling):
                    kwargs["places"] = plan["places"]
                takes_mode = "training" in getattr(operation, "call_signature_parameters", ())
                kwargs |= given.get(id(operation), mode if takes_mode else {})
                return operation(*args, **kwargs)

            outputs = run_graph(self, self._graph_inputs(named), run)
            stay_packed = "places" not in plan or self._pools
            return outputs if stay_packed else gather_steps(outputs, plan["places"])

        return distribution.on_split_batch(forward, self._as_tensors(inputs, mask))

    def rematerialized_call(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return call  # Each block is recomputed by itself, which is what saves memory.

    def compute_output_spec(self, inputs: Any, training: Any = None, mask: Any = None) -> Any:
        return super().compute_output_spec(self._graph_inputs(self._by_name(inputs)))

    def _graph_inputs(self, named: dict[str, Any]) -> Any:
        main = {side.input_name: named[side.input_name] for side in self._parts.sides}
        return main if len(main) > 1 else next(iter(main.values()))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        """The inputs as a dict with an entry for each side, and those optional ones given."""
        sides, like = self._parts.sides, self.input
        main = [side.input_name for side in sides]
        if not isinstance(inputs, dict):
            if len(sides) > 1:
                names = " and ".join(map(repr, main))
                raise ValueError(f"`inputs` must be a dict of {names}. Received: {type(inputs)}")
            is_wrapped = isinstance(inputs, list | tuple) and len(inputs) == 1
            inputs = {main[0]: inputs[0] if is_wrapped else inputs}
        named = {name: value for name, value in inputs.items() if value is not None}
        if len(sides) == 1 and isinstance(like, dict) and set(like) <= set(named):
            own = {name: named.pop(name) for name in like}
            named[main[0]] = own
        allowed = main + [side.prefix + name for side in sides for name in self._optional_inputs]
        for name in named.keys() - {PLAN}:
            arguments.choice("input name", name, allowed)
        if missing := [name for name in main if name not in named]:
            raise ValueError(f"The inputs lack {missing[0]!r}. Received: {list(inputs)}")
        return named

    def _as_tensors(self, inputs: Any, mask: Any = None) -> dict[str, Any]:
        """`_by_name`, converted, with the shapes checked."""
        named = self._by_name(inputs)
        if self._parts.sides[0].input_name == "token_ids" and ops.is_tensor(mask):
            named.setdefault("padding_mask", mask)
        for side in self._parts.sides:
            named = side.with_exact_times(named)
            optional = [side.prefix + name for name in side.optional_inputs(named)]
            if side.prefix + "positions" in named and side.stack.position is None:
                raise ValueError(f"`{side.prefix}positions` needs a `position` scheme.")
            if side.prefix + "token_type_ids" in named and not side.num_token_types:
                raise ValueError(f"`{side.prefix}token_type_ids` needs `num_token_types`.")
            for name in [*optional, *[side.input_name] * side.reads_tokens]:
                is_array = isinstance(named[name], np.ndarray)
                value = exact_in_32_bits(name, named[name]) if is_array else named[name]
                named[name] = ops.convert_to_tensor(value)
            for name in [side.input_name, *optional] if side.reads_tokens else ():
                ids, shape = named[side.input_name], named[name].shape
                shape = shape[:2] if name.endswith("positions") else shape
                arguments.shape(name, shape, batch=ids.shape[0], length=ids.shape[-1])
        return named

    def quantize(self, *args: Any, **kwargs: Any) -> Any:
        """As in Keras, which collects garbage after each layer. Here that skips older objects."""
        if gc.get_freeze_count():  # The program has frozen objects itself.
            return super().quantize(*args, **kwargs)

        def freeze(phase: str, details: dict[str, int]) -> None:
            if (phase, details["generation"]) == ("stop", 2):
                gc.freeze()  # Again, since Keras may import TensorFlow on the way.

        gc.freeze()
        gc.callbacks.append(freeze)
        try:
            return super().quantize(*args, **kwargs)
        finally:
            gc.callbacks.remove(freeze)
            gc.unfreeze()
            gc.collect()

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """As in Keras. The default signature has the sizes of `export_shape`, if that is set."""
        if input_signature is None and (shape := self.architecture.export_shape):
            fixed = self._parts.sides[0].input_name

            def spec(x: keras.KerasTensor) -> keras.InputSpec:
                sizes = (None, *shape) if x.name == fixed else x.shape
                return keras.InputSpec(x.dtype, sizes, name=x.name)

            input_signature = [keras.tree.map_structure(spec, self.input)]
        super().export(filepath, format, verbose, input_signature, **kwargs)

    def get_quantization_layer_structure(self, mode: Any = None) -> dict[str, Any] | None:
        """The layers that GPTQ and AWQ run their calibration text through."""
        side, *others = self._parts.sides
        if others or not side.reads_tokens:
            return None
        before = [
            layer
            for layer in (side.embedding, side.stack.add_positions, side.stack.embedding_norm)
            if layer
        ]
        return {"pre_block_layers": before, "sequential_blocks": list(side.stack.blocks)}

    def get_config(self) -> dict[str, Any]:
        schemes = [side.stack.position if side.is_inline else None for side in self._parts.sides]
        positions = list(map(serialize_shared, schemes))
        stacks = {side.role: side.stack for side in self._parts.sides if not side.is_inline}
        given = (self._parts.arguments | stacks).items()
        return {
            **self.architecture.get_config(),
            **{k: serialize_shared(v) if isinstance(v, keras.Layer) else v for k, v in given},
            "position": positions[0] if schemes[0] is schemes[-1] else positions,
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
            **self._state_config(),
        }
