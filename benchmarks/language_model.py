"""Trains a character-level `CausalLM` per position scheme, then tests it past its context.

    python benchmarks/language_model.py tinyshakespeare/input.txt --plot lengths.png

The size, batch and context are those of nanoGPT's CPU recipe.
"""

import argparse
import time

import keras
import numpy as np

import keras_pe as pe

CONTEXT, BATCH = 64, 12
LENGTHS = (64, 128, 256, 512, 1024)
SCHEMES = ("rotary", "alibi", "relative", "shaw", "xpos", "fire", "cope", "sine", "learned", "none")
MARKERS = "osD^vPX*<>hp"


def characters(path: str) -> tuple[np.ndarray, np.ndarray, int]:
    text = "".join(line + "\n" for line in pe.text.read_lines(path))
    alphabet, ids = np.unique(list(text), return_inverse=True)
    split = len(ids) * 9 // 10
    return ids[:split].astype("int32"), ids[split:].astype("int32"), len(alphabet)


def new_model(vocabulary_size: int, scheme: str, max_length: int = CONTEXT) -> keras.Model:
    position = None if scheme == "none" else scheme
    return pe.models.CausalLM(
        vocabulary_size,
        num_layers=4,
        num_heads=4,
        hidden_dim=128,
        intermediate_dim=512,
        position=position,
        max_length=max_length,
        pad_token_id=None,
        end_token_id=None,
        activation="gelu",
        use_bias=False,
    )


def train(model: keras.Model, ids: np.ndarray, steps: int) -> None:
    starts = np.random.default_rng(0).integers(len(ids) - CONTEXT, size=steps * BATCH)
    windows = ids[starts[:, None] + np.arange(CONTEXT + 1)]
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - 100, warmup_target=5e-3, warmup_steps=100
    )
    model.compile(pe.training.BlockMuon(rate, adam_beta_2=0.99, weight_decay=0.1))
    model.fit(windows[:, :-1], windows[:, 1:], BATCH, shuffle=False, verbose=0)


def loss(model: keras.Model, ids: np.ndarray, length: int) -> float:
    """Nats per character over consecutive windows of `length`."""
    size = (len(ids) - 1) // length * length
    x, y = ids[:size].reshape(-1, length), ids[1 : size + 1].reshape(-1, length)
    return model.evaluate(x, y, batch_size=2048 // length, verbose=0)


def by_length(model: keras.Model, scheme: str, ids: np.ndarray) -> dict[str, list[float]]:
    if scheme == "learned":
        stretched = [new_model(model.architecture.vocabulary_size, scheme, n) for n in LENGTHS]
        for twin in stretched:
            pe.layers.transfer_weights(model, twin)
            twin.compile()
        return {
            "learned, interpolated": [
                loss(m, ids, n) for m, n in zip(stretched, LENGTHS, strict=True)
            ]
        }
    rows = {scheme: [loss(model, ids, length) for length in LENGTHS]}
    if scheme == "rotary":
        rows["rotary, YaRN"] = []
        for length in LENGTHS:
            scaling = {
                "scaling_factor": length / CONTEXT,
                "original_max_position_embeddings": CONTEXT,
            }
            pe.layers.set_rotary_scaling(model, rope_type="yarn", **scaling)
            rows["rotary, YaRN"].append(loss(model, ids, length))
        # This scaling follows the length by itself, so one setting serves all columns.
        pe.layers.set_rotary_scaling(model, rope_type="dynamic_ntk", scaling_factor=2)
        rows["rotary, dynamic NTK"] = [loss(model, ids, length) for length in LENGTHS]
    return rows


def plot(rows: dict[str, list[float]], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for index, (name, losses) in enumerate(rows.items()):
        # The ten colours come round again, so later lines are dashed.
        axes.plot(LENGTHS, losses, "-" if index < 10 else "--", marker=MARKERS[index], label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(LENGTHS, map(str, LENGTHS))
    axes.set(xlabel=f"Context in characters (trained at {CONTEXT})", ylabel="Validation loss")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file, which may be gzipped")
    parser.add_argument("--schemes", nargs="+", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--plot", help="where to save the picture")
    options = parser.parse_args()
    training, validation, vocabulary_size = characters(options.text)
    rows: dict[str, list[float]] = {}
    for scheme in options.schemes:
        keras.utils.set_random_seed(0)
        model, start = new_model(vocabulary_size, scheme), time.monotonic()
        train(model, training, options.steps)
        seconds, whole = time.monotonic() - start, loss(model, validation, CONTEXT)
        print(f"{scheme}: {seconds:.0f} s, loss {whole:.3f} on the whole validation split")
        for name, losses in by_length(model, scheme, validation[: 16 * 1024 + 1]).items():
            rows[name] = losses
            print(f"| {name} | " + " | ".join(f"{x:.2f}" for x in losses) + " |", flush=True)
    if options.plot:
        plot(rows, options.plot)


if __name__ == "__main__":
    main()
