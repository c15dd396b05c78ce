"""Low-rank adaptation of attention: enabling it, saving it and merging it."""

from typing import Any

import keras
import numpy as np

from keras_pe import arguments
from keras_pe.keras_compat.layers import own_weights, sublayers
from keras_pe.layers.sublayers import forget_compiled, has_lora, layers_in, set_trainable, walk

PROJECTIONS = ("query", "key", "value", "output", "feedforward")


def enable_lora(
    model: keras.Layer,
    rank: int,
    lora_alpha: float | None = None,
    targets: tuple[str, ...] = ("query", "value"),
) -> None:
    """Freezes `model` and adds trainable low-rank adapters to its blocks.

    Compile the model afterwards. To go on training another layer, such as a new head, set its
    `trainable` to True. A saved model keeps its adapters; `merge_lora` folds them in.

    Args:
        model: Any built model or layer that holds keras_pe blocks.
        rank: Rank of the adapters.
        lora_alpha: The adapters are scaled by `lora_alpha / rank`. Default: `rank`.
        targets: Some of `"query"`, `"key"`, `"value"`, `"output"` and `"feedforward"`.

    Example:

    >>> model = pe.models.CausalLM(100, 1, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> pe.layers.enable_lora(model, rank=2)
    >>> len(model.trainable_weights)
    4
    """
    rank = arguments.integer("rank", rank)
    if lora_alpha is not None:
        arguments.positive("lora_alpha", lora_alpha)
    if isinstance(targets, str) or not targets:
        arguments.refuse("targets", targets, f"a tuple of some of {PROJECTIONS}")
    names = [arguments.choice("targets", target, PROJECTIONS) for target in dict.fromkeys(targets)]
    offers = [layer.lora_targets() for layer in layers_in(model) if hasattr(layer, "lora_targets")]
    denses = [dense for offer in offers for name in names for dense in offer.get(name, ())]
    if not denses:
        raise ValueError(
            f"`model` ({model.name}) holds no built keras_pe block or attention layer with any "
            f"of the `targets` {tuple(names)}."
        )
    if any(has_lora(dense) for dense in denses):
        raise ValueError("LoRA is already enabled on this model.")
    set_trainable(model, True)
    for dense in denses:
        dense.enable_lora(rank, lora_alpha=lora_alpha)
    _freeze_all_but_adapters(model)
    forget_compiled(model)


def _freeze_all_but_adapters(layer: keras.Layer) -> None:
    # Whole layers are frozen where possible, since Keras's configs record only that.
    if not any(has_lora(inner) for inner in layers_in(layer)):
        set_trainable(layer, False)
        return
    for weight in own_weights(layer):
        weight.trainable = _is_adapter(weight)
    for child in sublayers(layer):
        _freeze_all_but_adapters(child)


def merge_lora(model: keras.Layer) -> None:
    """Adds the adapters of `model` to its kernels, removes them, and unfreezes all weights.

    Compile the model again before training it. Quantized kernels are rounded anew.

    Example:

    >>> model = pe.models.CausalLM(100, 1, num_heads=2, hidden_dim=16, intermediate_dim=32)
    >>> pe.layers.enable_lora(model, rank=2)
    >>> pe.layers.merge_lora(model)
    >>> len(model.trainable_weights)
    19
    """
    adapted = [layer for layer in layers_in(model) if has_lora(layer)]
    if not adapted:
        raise ValueError(f"`model` ({model.name}) has no LoRA adapters.")
    for layer in adapted:
        merged: dict[str, Any] = {}
        layer.save_own_variables(merged)
        for weight in filter(_is_adapter, layer.weights):
            delattr(layer, weight.name)
        layer.lora_enabled, layer.lora_rank, layer.lora_alpha = False, None, None
        layer.load_own_variables(merged)
    set_trainable(model, True)
    forget_compiled(model)


def adapted_parts(owner: keras.Layer) -> dict[str, keras.Layer]:
    """By their paths, the layers with adapters that no layer inside `owner` saves already."""
    found, inner_owners = {}, []
    for path, layer, _ in list(walk(owner))[1:]:
        if hasattr(type(layer), "_unmerged_lora"):
            inner_owners.append(f"{path}/")
        elif has_lora(layer) and not path.startswith(tuple(inner_owners)):
            found[path[1:].replace("/", ".")] = layer
    return found


def save_unmerged(owner: keras.Layer, store: Any) -> None:
    """Stores the adapted layers of `owner` as they are.

    They also store their merged kernels, so that a model without adapters can load the file.
    """
    for path, layer in adapted_parts(owner).items():
        for weight in layer.weights:
            store[f"{path}.{weight.name}"] = weight


def load_unmerged(owner: keras.Layer, store: Any) -> None:
    saved = set(store.keys())
    for path, layer in adapted_parts(owner).items():
        keys = [f"{path}.{weight.name}" for weight in layer.weights]
        values = [np.asarray(store[key]) for key in keys if key in saved]
        if [value.shape for value in values] == [tuple(w.shape) for w in layer.weights]:
            layer.set_weights(values)
            continue
        # The file has other adapters, or none. Keras has set both factors to zero, from where
        # neither would ever get a gradient.
        first = next(w for w in layer.weights if _is_adapter(w) and w.name.endswith("_a"))
        first.assign(keras.initializers.HeUniform()(first.shape, first.dtype))


def _is_adapter(weight: keras.Variable) -> bool:
    return weight.name.startswith("lora_")
