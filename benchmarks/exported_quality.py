"""Measures what int8 costs a language model, on the exports of `benchmarks.exported`.

    python -m benchmarks.exported_quality smollm2 distilgpt2 --work FOLDER --text input.txt.gz

It prints the perplexity on the first 16 rows of 128 tokens, for CTranslate2 too.
"""

import argparse
from pathlib import Path

import ctranslate2
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import keras_pe as pe
from benchmarks.cases import CHECKPOINTS
from benchmarks.exported import converted, exported, vocabulary
from keras_pe.runtime.model import open_session

ROWS, LENGTH = 16, 128


def perplexity(folder: Path, ids: np.ndarray) -> float:
    step = open_session(folder / "decoder_step.onnx", threads=1)
    layers, _, _, heads, _, head_dim = step.get_inputs()[1].shape
    cache, losses = np.zeros((layers, 2, len(ids), heads, 0, head_dim), "float32"), []
    for tokens, labels in zip(ids.T, ids.T[1:], strict=False):
        feeds = {"token_ids": tokens[:, None], "cache": cache}
        logits, cache = step.run(["logits", "new_cache"], feeds)
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(ids)), labels])
    return float(np.exp(np.mean(losses)))


def peer_perplexity(folder: Path, ids: np.ndarray) -> float:
    peer = ctranslate2.Generator(str(folder), compute_type="int8")
    scored = peer.score_batch(np.array(vocabulary(folder))[ids].tolist(), max_batch_size=4)
    return float(np.exp(-np.mean([row.log_probs for row in scored])))


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("names", nargs="+", choices=("smollm2", "distilgpt2"))
    parser.add_argument("--work", type=Path, required=True, help="where the models are kept")
    parser.add_argument("--text", type=Path, required=True, help="a text file, perhaps gzipped")
    given = parser.parse_args()
    text = "\n".join(pe.text.read_lines(given.text))[: 10 * ROWS * LENGTH]
    for name in given.names:
        tokenizer = Tokenizer.from_file(hf_hub_download(CHECKPOINTS[name], "tokenizer.json"))
        ids = np.array(tokenizer.encode(text).ids[: ROWS * LENGTH], "int32").reshape(ROWS, LENGTH)
        exact, rounded = (
            perplexity(exported(name, x, given.work), ids) for x in ("float32", "int8")
        )
        peer = peer_perplexity(converted(name, "int8", given.work), ids)
        print(
            f"{name}: float32 {exact:.2f}, int8 {rounded:.2f} ({rounded / exact - 1:+.1%}), "
            f"CTranslate2 int8 {peer:.2f} ({peer / exact - 1:+.1%})"
        )


if __name__ == "__main__":
    main()
