"""How `keras.distribution.ModelParallel` splits the weights of the reference models."""

from collections.abc import Collection

import keras

from keras_pe import arguments

#: The axes of each weight, with 1 for the one to split, under the argument that sizes that one.
_SPLITS: dict[str, dict[str, tuple[int, ...]]] = {
    "num_heads": {
        "query/kernel": (0, 1, 0),
        "query/bias": (1, 0),
        "attention_output/kernel": (1, 0, 0),
    },
    "num_key_value_heads": {
        "key/kernel": (0, 1, 0),
        "key/bias": (1, 0),
        "value/kernel": (0, 1, 0),
        "value/bias": (1, 0),
    },
    "intermediate_dim": {
        "feedforward_intermediate_dense/kernel": (0, 1),
        "feedforward_intermediate_dense/bias": (1,),
        "feedforward_linear_dense/kernel": (0, 1),
        "feedforward_linear_dense/bias": (1,),
        "feedforward_output_dense/kernel": (1, 0),
    },
    "vocabulary_size": {
        "token_embedding/table/embeddings": (1, 0),
        "token_embedding/table/reverse_embeddings": (0, 1),
    },
    "source_vocabulary_size": {"source_embedding/table/embeddings": (1, 0)},
}


def layout_map(
    device_mesh: keras.distribution.DeviceMesh,
    model_axis: str = "model",
    whole: Collection[str] = (),
) -> keras.distribution.LayoutMap:
    """A layout that splits attention heads, feed-forward units and token tables between devices.

    Norms, position tables and the classifier's head are small, and stay whole on every device.

    Args:
        device_mesh: The devices.
        model_axis: The name of the mesh axis along which weights are split.
        whole: The sizes not to split, for those that the length of that axis does not divide:
            any of `"num_heads"`, `"num_key_value_heads"`, `"intermediate_dim"`,
            `"vocabulary_size"` and `"source_vocabulary_size"`.

    Example:

    >>> devices = ["cpu:0", "cpu:1", "cpu:2", "cpu:3"]
    >>> mesh = keras.distribution.DeviceMesh((2, 2), ["batch", "model"], devices)
    >>> pe.models.layout_map(mesh)["decoder_0/self_attention/query/kernel"].axes
    (None, 'model', None)
    """
    if not isinstance(device_mesh, keras.distribution.DeviceMesh):
        arguments.refuse("device_mesh", device_mesh, "a keras.distribution.DeviceMesh")
    arguments.choice("model_axis", model_axis, device_mesh.axis_names)
    names = [whole] if isinstance(whole, str) else whole
    kept = {arguments.choice("whole", name, _SPLITS) for name in names}
    layouts = keras.distribution.LayoutMap(device_mesh)
    for name, weights in _SPLITS.items():
        for path, marks in () if name in kept else weights.items():
            layouts[f"(.*/)?{path}"] = tuple(model_axis if mark else None for mark in marks)
    return layouts


def check_splits(**sizes: int | None) -> None:
    """Refuses a size that the current distribution would split, and cannot split evenly."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return
    mesh = distribution.device_mesh
    lengths = dict(zip(mesh.axis_names, mesh.shape, strict=True))
    for name, size in sizes.items():
        path, marks = next(iter(_SPLITS[name].items()))
        layout = distribution.get_tensor_layout(path)
        axis = None if layout is None else dict(enumerate(layout.axes)).get(marks.index(1))
        if size is not None and size % lengths.get(axis, 1):
            allowed = (
                f"a multiple of {lengths[axis]}, the length of the mesh axis {axis!r}, or be kept "
                f"whole by layout_map(mesh, whole=[{name!r}])"
            )
            arguments.refuse(name, size, allowed)
