"""Seeded properties of the blocks, over shapes, dtypes, masks and options."""

import itertools
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_pe import layers
from keras_pe.layers.attention import mask as attention_mask
from keras_pe.layers.positions import sine_position_encoding
from tests import reference
from tests.helpers import (
    BACKEND,
    BLOCK_SCHEMES,
    TOLERANCE,
    array,
    built,
    close,
    differ,
    normal,
    run,
)


@dataclass(frozen=True)
class Case:
    kind: str
    options: dict
    mask: np.ndarray
    width: int = 8
    sine: bool = False
    seed: int = 0

    def __post_init__(self):
        kind = layers.TransformerEncoder if self.kind == "encoder" else layers.TransformerDecoder
        shapes = [(None, None, self.width)] * (2 if self.kind == "cross" else 1)
        block = built(kind(16, kernel_initializer="zeros", **self.options), *shapes, seed=self.seed)
        x = normal(*self.mask.shape, self.width, seed=self.seed)
        source = normal(len(x), 3, self.width, seed=self.seed + 1)
        vars(self).update(
            block=block, x=x, source=source, tolerance=TOLERANCE[block.dtype_policy.name]
        )

    def forward(self, x, mask, source, **more):
        if self.kind == "encoder":
            return self.block(x, padding_mask=mask)
        if self.kind == "cross":
            more.update(encoder_sequence=source, encoder_padding_mask=np.array([[1, 0, 1]], bool))
        return self.block(x, decoder_padding_mask=mask, **more)

    def outputs(self, x=None, mask=None):
        add = layers.AddPositions(dtype=self.block.dtype_policy)

        def function(x, mask, source):
            return self.forward(add(x, mask=mask) if self.sine else x, mask, source)

        x, mask = self.x if x is None else x, self.mask if mask is None else mask
        # JAX compiles every eager operation, so one graph is the quicker way there.
        return array(run(function, x, mask, self.source[: len(x)], compile_it=BACKEND == "jax"))


@st.composite
def cases(draw, kinds=("encoder", "decoder", "cross"), **fixed):
    heads, groups = draw(st.sampled_from([(2, 2), (1, 1), (3, 3), (4, 2), (3, 1)]))
    options = {
        "num_heads": heads,
        "num_key_value_heads": groups,
        "position": draw(st.sampled_from(BLOCK_SCHEMES)),
        "normalize_first": draw(st.booleans()),
        "normalization": draw(st.sampled_from(["layer", "rms"])),
        "gated": draw(st.booleans()),
        "use_bias": draw(st.booleans()),
        "sliding_window": draw(st.sampled_from([None, None, 2, 4])),
        "dropout": draw(st.sampled_from([0, 0.5])),
        "dtype": draw(st.sampled_from(["float32"] * 4 + ["mixed_float16", "mixed_bfloat16"])),
        **fixed,
    }
    seed = draw(st.integers(0, 1000))
    shape = draw(st.sampled_from([2, 1, 3])), draw(st.sampled_from([6, 1, 2, 11, 20]))
    mask = np.random.default_rng(seed).random(shape) < draw(st.sampled_from([0.7, 1.0]))
    mask[0, shape[1] // 2] = True
    return Case(draw(st.sampled_from(kinds)), options, mask, 4 * heads, draw(st.booleans()), seed)


def scaled_close(case, actual, expected):
    close(actual, expected, case.tolerance * max(np.abs(expected).max(initial=0) / 2, 1))


def matches_reference(case):
    outputs = case.outputs()
    for row, real in enumerate(case.mask):
        if real.any():
            x = case.x[row, real] + case.sine * reference.sine(range(real.sum()), case.width)
            source = case.source[row, [0, 2]] if case.kind == "cross" else None
            scaled_close(case, outputs[row, real], reference.block(case.block, x, source))


def ignores_padding_and_other_rows(case):
    real = case.mask[0]
    padded = np.pad(case.x[:1, real], ((0, 0), (2, 3), (0, 0)), constant_values=7)
    alone = case.outputs(padded, np.pad(real[None, real], ((0, 0), (2, 3))))
    scaled_close(case, alone[0, 2:-3], case.outputs()[0, real])


def ignores_the_future(case):
    kept, changed = case.x.shape[1] // 2 + 1, case.x.copy()
    changed[:, kept:] += 1 + normal(case.width)
    close(case.outputs(changed)[:, :kept], case.outputs()[:, :kept], 1e-6)


@given(cases())
@settings(max_examples=2 * settings.default.max_examples)
def test_outputs_match_the_reference(case):
    matches_reference(case)


@given(cases())
def test_padding_and_other_rows_change_nothing(case):
    ignores_padding_and_other_rows(case)


@given(cases(["decoder", "cross"]))
def test_no_token_sees_its_future(case):
    ignores_the_future(case)


@given(cases(["decoder", "cross"]), st.lists(st.integers(1, 19), max_size=2))
def test_cached_decoding_in_any_chunking(case, cuts):
    case, (batch, length) = replace(case, sine=False), case.mask.shape
    edges = sorted({0, length, *(cut % length for cut in cuts)})

    def decode(x, mask, source):
        own, cross = (
            np.zeros((batch, 2, n, case.block.num_key_value_heads, 4), "float32")
            for n in (length + 1, 3)
        )
        outputs = []
        for start, end in itertools.pairwise(edges):
            more = {"self_attention_cache": own, "self_attention_cache_update_index": start}
            if case.kind == "cross":
                more.update(
                    cross_attention_cache=cross,
                    cross_attention_cache_update_index=None if start else 0,
                )
            y, *caches = case.forward(x[:, start:end], mask[:, start:end], source, **more)
            own, cross = caches[0], caches[-1]
            outputs.append(y)
        return keras.ops.concatenate(outputs, axis=1)

    cached = array(run(decode, case.x, case.mask, case.source, compile_it=BACKEND == "jax"))
    scaled_close(case, cached[case.mask], case.outputs()[case.mask])


@given(cases(["encoder"], sliding_window=None, dtype="float32"))
def test_only_positions_break_permutation_equivariance(case):
    case, order = replace(case, mask=np.ones((1, 6), bool)), [3, 0, 5, 1, 2, 4]
    check = differ if case.sine or case.options["position"] else close
    check(case.outputs(case.x[:, order]), case.outputs()[:, order])


@given(cases())
def test_saving_changes_nothing(case):
    inputs = [keras.Input((None, case.width)), keras.Input((None,), dtype="bool")]
    more = {"encoder_sequence": inputs[0]} if case.kind == "cross" else {}
    name = "padding_mask" if case.kind == "encoder" else "decoder_padding_mask"
    model = keras.Model(inputs, case.block(inputs[0], **{name: inputs[1]}, **more))
    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder, "model.keras"))
        loaded = keras.saving.load_model(Path(folder, "model.keras"))
    both = run(
        lambda *a: (loaded(list(a)), model(list(a))), case.x, case.mask, compile_it=BACKEND == "jax"
    )
    close(*both, 0)


def shift_the_causal_mask(monkeypatch):
    column = attention_mask._column
    monkeypatch.setattr(attention_mask, "_column", lambda slots: column(slots) + 1)


def drop_the_padding_mask(monkeypatch):
    monkeypatch.setattr(layers.blocks.decoder, "padding_of", lambda *_: None)


def swap_sine_and_cosine(monkeypatch):
    sin_cos = sine_position_encoding.sin_cos
    monkeypatch.setattr(sine_position_encoding, "sin_cos", lambda *a: sin_cos(*a)[::-1])


@pytest.mark.parametrize(
    "plant, check",
    [
        (shift_the_causal_mask, ignores_the_future),
        (drop_the_padding_mask, ignores_padding_and_other_rows),
        (swap_sine_and_cosine, matches_reference),
    ],
)
def test_planted_faults_are_caught(plant, check, monkeypatch):
    case = Case("decoder", {"num_heads": 2}, np.array([[0, 1, 1, 1, 1, 1]], bool), sine=True)
    check(case)
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        check(case)
