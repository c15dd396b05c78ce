"""What happens to layers after they are made: freezing, LoRA, quantization and a new dtype.

A layer that makes its own sub-layers rebuilds them from its arguments, which say none of this. So
its config also holds a record of how each sub-layer differs from its parent.
"""

from typing import Any

import keras
from keras.dtype_policies import DTypePolicyMap

from keras_pe.keras_compat import layers as compat
from keras_pe.keras_compat.quantization import CALIBRATED_MODES, make_calibrated_weights
from keras_pe.layers.sublayers import has_lora, layers_in, walk

Record = dict[str, dict[str, Any]]


def describe(root: keras.Layer) -> Record:
    """An entry for each layer in `root` that is not as a new layer of its parent would be."""
    record = {}
    for path, layer, parent in walk(root):
        entry: dict[str, Any] = {}
        if layer.trainable != parent.trainable:
            entry["trainable"] = layer.trainable
        weights = compat.own_weights(layer)
        if exceptions := [w.name for w in weights if w.trainable != layer.trainable]:
            entry["except"] = exceptions
        if float_policy(layer) not in (None, float_policy(parent)):
            entry["dtype"] = float_policy(layer)
        if layer.quantization_mode and layer is not root:
            entry["quantization"] = {
                "mode": layer.quantization_mode,
                "policy": layer.dtype_policy.name,
                "config": keras.saving.serialize_keras_object(layer.quantization_config),
            }
        if has_lora(layer):
            entry["lora"] = [layer.lora_rank, layer.lora_alpha]
        if entry:
            record[path] = entry
    return record


def restore(root: keras.Layer, record: Record) -> None:
    """Puts the layers in `root`, which are built, into the state that `describe` recorded."""
    for path, layer, parent in walk(root):
        entry = record.get(path, {})
        policy = entry.get("dtype", float_policy(parent))
        if policy and keras.DTypePolicy(policy).variable_dtype == layer.variable_dtype:
            _set_float_policy(layer, policy)
        if "quantization" in entry and layer.built:
            _quantize(layer, **entry["quantization"])
        if "lora" in entry and layer.built and not has_lora(layer):
            layer.enable_lora(*entry["lora"])
        trainable = entry.get("trainable", parent.trainable)
        compat.set_own_trainable(layer, trainable)
        for weight in compat.own_weights(layer):
            weight.trainable = trainable != (weight.name in entry.get("except", ()))


def restore_format_1(root: keras.Layer, entries: Record) -> None:
    """Format 1 recorded only quantization, by paths of layer names."""
    paths = {id(root): ""}
    for _, layer, parent in list(walk(root))[1:]:
        path = paths[id(layer)] = f"{paths[id(parent)]}/{layer.name}"
        if path in entries:
            _quantize(layer, **entries[path])


def _quantize(layer: keras.Layer, mode: str, config: Any, policy: str | None = None) -> None:
    if layer.quantization_mode is not None:
        return
    if mode in CALIBRATED_MODES:
        make_calibrated_weights(layer, keras.dtype_policies.get(policy))
    else:
        layer.quantize(mode, config=keras.saving.deserialize_keras_object(config))


def float_policy(layer: keras.Layer) -> str | None:
    """The name of the layer's policy without its quantization. None for a map of policies."""
    policy = layer.dtype_policy
    return None if isinstance(policy, DTypePolicyMap) else policy.name.rpartition("_from_")[2]


def _set_float_policy(layer: keras.Layer, name: str) -> None:
    if float_policy(layer) not in (None, name) and not isinstance(layer, keras.layers.InputLayer):
        prefix = "".join(layer.dtype_policy.name.rpartition("_from_")[:2])
        compat.set_own_policy(layer, keras.dtype_policies.get(prefix + name))


def assign_policy(root: keras.Layer, value: Any) -> None:
    """Gives `root` and all its layers a dtype policy. Quantized ones stay quantized."""
    policy = keras.dtype_policies.get(value)
    if isinstance(policy, DTypePolicyMap) or policy.quantization_mode:
        raise ValueError(
            f"`dtype_policy` cannot be set to {policy.name!r}. Call the model's `quantize`, or "
            "pass a map of policies to the constructor."
        )
    if root.weights and policy.variable_dtype != root.variable_dtype:
        raise ValueError(
            f"`dtype_policy` cannot be set to {policy.name!r}: the weights are already "
            f"{root.variable_dtype}. Use a mixed policy, or pass `dtype` to the constructor."
        )
    for layer in layers_in(root):
        _set_float_policy(layer, policy.name)
