"""Exporting the decoding loop. TensorFlow writes it, whichever backend trained the model."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import keras

from keras_pe import arguments, backend
from keras_pe.installation import require

FORMATS = ("saved_model", "onnx")


def export_generator(
    model: keras.Model,
    path: str | os.PathLike[str],
    format: str = "saved_model",
    num_beams: int = 4,
    early_stopping: bool = False,
) -> None:
    """Writes what generation needs, with dynamic batch and length, into the folder `path`.

    On JAX and torch this runs TensorFlow in a process of its own, which cannot load classes that
    you defined. Export a model with your own scheme from the TensorFlow backend.

    Args:
        model: A `Seq2SeqTransformer`, or for `"saved_model"` also a `CausalLM`.
        path: The folder to write.
        format: `"saved_model"` has the signatures `generate` and `generate_greedy`. `"onnx"` is
            `encoder.onnx` and `decoder_step.onnx`.
        num_beams: The beams of the `generate` signature.
        early_stopping: As in `generate`.
    """
    arguments.choice("format", format, FORMATS)
    if not hasattr(model, "generator") or (format == "onnx" and not hasattr(model, "encoder")):
        allowed = "a Seq2SeqTransformer" + (" or a CausalLM" if format != "onnx" else "")
        arguments.refuse("model", model, allowed)
    model.generator.loop(num_beams=num_beams, early_stopping=early_stopping)
    require("export", "tensorflow", *(["tf2onnx"] if format == "onnx" else []))
    if backend.NAME == "tensorflow":
        from keras_pe.export import tensorflow_graphs

        Path(path).mkdir(parents=True, exist_ok=True)
        if format == "onnx":
            tensorflow_graphs.write_onnx(model, Path(path))
        else:
            tensorflow_graphs.write_saved_model(model, Path(path), num_beams, early_stopping)
        return
    program = (
        "import sys, keras, keras_pe; _, file, path, format, beams, early = sys.argv; "
        "model = keras.saving.load_model(file, compile=False); "
        "keras_pe.generation.export_generator(model, path, format, int(beams), int(early))"
    )
    search = num_beams, int(early_stopping)
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "model.keras")
        model.save(file)
        result = subprocess.run(
            [sys.executable, "-c", program, file, path, format, *map(str, search)],
            env={**os.environ, "KERAS_BACKEND": "tensorflow"},
            capture_output=True,
            text=True,
            errors="replace",
        )
    if result.returncode:
        raise OSError(f"TensorFlow could not export the model:\n{result.stderr[-2000:]}")
