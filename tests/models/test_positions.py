"""Real-valued positions, and positions with several axes, through models, caches and generate."""

import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from tests import reference
from tests.generation.tools import check_scores, fed, varied
from tests.helpers import array, built, close, differ, normal
from tests.schemes import Distance

IDS = np.array([[1, 5, 6, 7], [1, 9, 4, 3]])
TIMES = np.array([[0, 0.5, 0.75, 4.25], [2, 2.125, 3.5, 3.75]], "float32")
POINTS = np.array([[[0, 0], [1, 2], [0, 1], [1, 0]], [[1, 1], [0, 2], [0, 0], [1, 2]]], "int32")


@pytest.mark.parametrize("position", ["sine", "rotary"])
def test_real_positions_follow_the_formula(position, monkeypatch):
    model, formula = varied(pe.models.CausalLM, position=position), reference.sine
    logits = array(model({"token_ids": IDS, "positions": TIMES}))
    differ(logits, model(IDS))
    rotary = reference.rotary
    for ids, times, row in zip(IDS, TIMES.astype("float64"), logits, strict=True):
        monkeypatch.setattr(reference, "sine", lambda _, width, t=times: formula(t, width))
        monkeypatch.setattr(reference, "rotary", lambda x, *_, t=times: rotary(x, t))
        close(row, reference.logits(model, ids), 1e-4)


def test_a_users_scheme_with_two_axes_follows_its_formula_also_with_a_cache():
    x, points = normal(2, 4, 8), normal(2, 4, 2, seed=1)
    block = built(pe.layers.TransformerDecoder(16, 2, position=Distance()), x.shape)
    plain = built(pe.layers.TransformerDecoder(16, 2), x.shape)
    bias = -np.abs(points[:, :, None] - points[:, None]).sum(-1)[:, None]
    expected, cache = array(plain(x, attention_bias=bias)), ops.zeros((2, 2, 4, 2, 4))
    close(block(x, positions=points), expected)
    for start in (0, 2):
        y, cache = block(
            x[:, start : start + 2],
            self_attention_cache=cache,
            self_attention_cache_update_index=start,
            positions=points,
        )
        close(y, expected[:, start : start + 2])


@pytest.mark.parametrize(
    "kind", ["GridSinePositionEncoding", "GridPositionEmbedding", "GridRotaryEmbedding"]
)
def test_a_grid_takes_coordinates_for_the_numbers_of_its_cells(kind):
    model = varied(
        pe.models.SequenceClassifier, position=getattr(pe.layers, kind)((2, 3)), tie_output=True
    )
    cells = POINTS[..., 0] * 3 + POINTS[..., 1]
    expected = model({"token_ids": IDS, "positions": cells})
    close(model({"token_ids": IDS, "positions": POINTS}), expected)
    differ(model({"token_ids": IDS, "positions": cells[::-1].copy()}), expected)


@pytest.mark.parametrize(
    "position, positions",
    [
        (lambda: "sine", TIMES),
        (Distance, POINTS / np.float32(2)),
        (lambda: pe.layers.GridRotaryEmbedding((2, 3)), POINTS),
    ],
    ids=["times", "own scheme", "grid"],
)
def test_new_tokens_go_on_from_the_highest_position_of_the_prompt(position, positions):
    model, mask = varied(pe.models.CausalLM, position=position()), IDS != 9
    tokens, scores = model.generate(
        IDS * mask, 3, 2, positions=positions, end_token_id=None, return_scores=True
    )
    later = [p[real].max() + np.arange(1, 3) for p, real in zip(positions, mask, strict=True)]
    later = np.stack([later] * 2, axis=-1) if positions.ndim == 3 else later
    positions = np.concatenate([positions, later], axis=1).astype(positions.dtype)
    logits = model({"token_ids": fed(IDS * mask, tokens), "positions": positions})
    check_scores(logits, tokens, scores)


def test_the_positions_of_a_source_reach_fit_and_generate():
    model = varied(pe.models.Seq2SeqTransformer, position=(Distance(), "sine"), dropout=0.0)
    points = normal(2, 4, 2)
    tokens, scores = model.generate(IDS, 3, positions=points, end_token_id=None, return_scores=True)
    inputs = {
        "encoder_token_ids": IDS,
        "encoder_positions": points,
        "decoder_token_ids": fed(IDS[:, :1], tokens),
    }
    check_scores(model(inputs), tokens, scores)
    ragged = [IDS[0], IDS[1, :2]], [points[0], points[1, :2]]
    options = {"positions": ragged[1], "end_token_id": None, "return_scores": True}
    close(model.generate(ragged[0], 3, **options)[1][0], scores[0])
    model.compile("sgd")
    close(model.fit(inputs, tokens, verbose=0).history["loss"][0], -scores.mean(), 1e-4)
