"""A model folder as an artifact that runs without keras_pe."""

import json

from keras_pe.export.generator import export_generator
from keras_pe.text.data.lines import FilePath
from keras_pe.text.storage import folder
from keras_pe.text.storage.atomic import new_folder
from keras_pe.text.translator import NUM_BEAMS, Translator

_MARKER = "keras_pe_export.json"
_ARTIFACTS = (
    "saved_model.pb",
    "fingerprint.pb",
    "variables/variables.index",
    "variables/variables.data-*-of-*",
    "variables",
    "assets",
    "encoder.onnx",
    "decoder_step.onnx",
)


def export(
    model_folder: FilePath,
    out: FilePath,
    format: str = "saved_model",
    num_beams: int = NUM_BEAMS,
    overwrite: bool = False,
) -> None:
    """Writes the folder `out`: what `export_generator` writes, and the tokenizer beside it."""
    with new_folder(out, overwrite, marker=_MARKER, outdated=_ARTIFACTS) as staging:
        translator = Translator.load(model_folder)
        export_generator(translator.model, staging, format, num_beams, early_stopping=True)
        translator.tokenizer.save(staging / folder.TOKENIZER)
        (staging / _MARKER).write_text(json.dumps({"format": format}) + "\n", encoding="utf-8")
