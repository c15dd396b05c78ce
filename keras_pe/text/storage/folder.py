"""The model folder: a `.keras` file, a tokenizer, and a manifest with the format version."""

import json
import os
import zipfile
from pathlib import Path
from typing import Any

import keras

from keras_pe.models import Seq2SeqTransformer
from keras_pe.text.data.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST, MODEL, TOKENIZER = "keras_pe.json", "model.keras", "tokenizer.json"
_DIGEST = "vocabulary_sha256"


def write_folder(
    folder: Path, model: Seq2SeqTransformer, tokenizer: Tokenizer, facts: dict[str, Any]
) -> None:
    model.save(folder / MODEL)
    tokenizer.save(folder / TOKENIZER)
    digest = tokenizer.digest()
    # Keras ignores the archive's comment, which stays with the model if it is copied elsewhere.
    with zipfile.ZipFile(folder / MODEL, "a") as archive:
        archive.comment = f"{_DIGEST}={digest}".encode()
    manifest = json.dumps({"format_version": FORMAT_VERSION, **facts, _DIGEST: digest}, indent=2)
    (folder / MANIFEST).write_text(manifest + "\n", encoding="utf-8")


def read_folder(
    path: str | os.PathLike[str],
) -> tuple[Seq2SeqTransformer, Tokenizer, dict[str, Any]]:
    folder = Path(path)
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no model folder {folder}. `keras-pe train` writes one.")
    for name in (MANIFEST, MODEL, TOKENIZER):
        if not (folder / name).is_file():
            raise FileNotFoundError(f"{folder} is not a whole model folder: {name} is missing.")
    facts, recorded = _read_manifest(folder / MANIFEST)
    tokenizer = Tokenizer.load(folder / TOKENIZER)
    model, trained_with = _read_model(folder / MODEL)
    # Older folders record no digest, and a model that Keras has saved again has lost its own.
    if any(digest not in (None, tokenizer.digest()) for digest in (recorded, trained_with)):
        raise ValueError(
            f"{folder} mixes the files of two models: {TOKENIZER} is not the one that {MODEL} and "
            f"{MANIFEST} were saved with. Restore all three from one copy."
        )
    return model, tokenizer, facts


def _read_manifest(path: Path) -> tuple[dict[str, Any], str | None]:
    """Return the training lengths, and the digest of the vocabulary if there is one."""
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, f"no format version can be read: {error}") from None
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version!r}, and this keras_pe reads version "
            f"{FORMAT_VERSION}. Upgrade keras_pe."
        )
    facts = {name: manifest.get(name) for name in ("longest_source", "length_ratio")}
    if not all(isinstance(value, int | float) and value > 0 for value in facts.values()):
        raise _damaged(path, f"these must be positive numbers: {facts}")
    return facts, manifest.get(_DIGEST)


def _read_model(path: Path) -> tuple[Seq2SeqTransformer, str | None]:
    """Return the model, and the digest of its vocabulary if there is one."""
    try:
        with zipfile.ZipFile(path) as archive:
            # Keras does not always verify checksums, and changed bytes would load as weights.
            if broken := archive.testzip():
                raise zipfile.BadZipFile(f"{broken} fails its checksum")
            key, _, digest = archive.comment.decode("latin-1").partition("=")
        model = keras.saving.load_model(path, compile=False)
    except (zipfile.BadZipFile, EOFError, KeyError, NotImplementedError) as error:
        raise _damaged(path, str(error)) from None
    except TypeError as error:  # Keras raises this for a class that it does not know.
        raise ValueError(f"{path} cannot be loaded: {str(error)[-600:]}") from error
    if not isinstance(model, Seq2SeqTransformer):
        raise _damaged(path, f"it holds a {type(model).__name__}, not a Seq2SeqTransformer")
    return model, digest if key == _DIGEST else None


def _damaged(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path} is damaged ({cause}). Restore it from a copy, or train again.")
