"""`Generator` on models that a user puts together."""

import keras
import numpy as np
import pytest
from keras import ops

import keras_pe as pe
from tests.generation.tools import check_greedy, check_scores, fed, markov, varied
from tests.helpers import array, close, differ, normal, randomize

PROMPTS, STARTS = np.array([[1, 5], [1, 9]]), np.ones((2, 1), "int32")
SOURCES = np.array([[3, 4, 5, 6, 7, 8], [11, 9, 7, 5, 3, 4]])


def token_ids():
    return keras.Input((None,), dtype="int32")


class AdaptedBlock(pe.layers.TransformerDecoder):
    def build(self, decoder_sequence_shape):
        super().build(decoder_sequence_shape)
        self.adapter = keras.layers.Dense(8, activation="tanh")
        self.adapter.build(decoder_sequence_shape)

    def call(self, decoder_sequence, **kwargs):
        x = super().call(decoder_sequence, **kwargs)
        return x + 3 * self.adapter(x)


class ReversedStack(pe.layers.TransformerStack):
    def call(self, inputs, encoder_sequence=None, **kwargs):
        return ops.flip(super().call(inputs, encoder_sequence, **kwargs), -1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: AdaptedBlock(16, 2, position="rotary"),
        lambda: ReversedStack(2, 16, 2, causal=True, position="sine", normalize_first=True),
    ],
    ids=["block", "stack"],
)
def test_the_call_of_a_subclass_runs_in_generation(make):
    embed, decoder, head = keras.layers.Embedding(12, 8), make(), keras.layers.Dense(12)
    model = randomize(keras.Sequential([token_ids(), embed, decoder, head]), scale=0.7)
    generator = pe.generation.Generator(
        model, lambda ids, cache: decoder.decode(embed(ids), cache), head, end_token_id=None
    )
    tokens, scores = generator.generate(PROMPTS, max_new_tokens=5, return_scores=True)
    logits = model(fed(PROMPTS, tokens))
    check_greedy(logits, tokens)
    check_scores(logits, tokens, scores)


def own_translator(source, encode):
    """A model, and a generator whose `encode` returns the encoder's output and nothing else."""
    embed = pe.layers.TokenAndPositionEmbedding(12, 8, 8)
    block, head, ids = pe.layers.TransformerDecoder(16, 2), keras.layers.Dense(12), token_ids()
    model = keras.Model([source, ids], head(block(embed(ids), encode(source))))
    return randomize(model, scale=0.7), pe.generation.Generator(
        model,
        lambda ids, cache, x: block.decode(embed(ids, positions=cache.positions), cache, x),
        head,
        lambda source, mask: (encode(source),),
        end_token_id=None,
    )


def test_an_encoder_that_ignores_masks_sees_its_sources_as_in_training():
    embed, encoder = (
        pe.layers.TokenAndPositionEmbedding(12, 6, 8),
        pe.layers.TransformerEncoder(8, 2),
    )
    model, generator = own_translator(token_ids(), lambda ids: encoder(embed(ids)))
    tokens, scores = generator.generate(STARTS, SOURCES, 5, return_scores=True)
    logits = model([SOURCES, fed(STARTS, tokens)])
    check_greedy(logits, tokens)
    check_scores(logits, tokens, scores)


def test_a_mask_that_the_encoders_output_carries_holds_when_streaming():
    masking, encoder = keras.layers.Masking(), pe.layers.TransformerEncoder(8, 2)
    model, generator = own_translator(keras.Input((None, 8)), lambda x: encoder(masking(x)))
    frames = normal(2, 6, 8)
    frames[1, 1:] = 0
    tokens = np.stack(list(generator.stream(STARTS, frames, 8)), axis=1)
    check_greedy(model([frames, fed(STARTS, tokens)]), tokens)
    unpadded = generator.generate(STARTS, [frames[0], frames[1, :1]], 8)
    assert unpadded.tolist() == tokens.tolist()


def test_a_softmax_head_is_sampled_as_probabilities():
    generator = markov({1: {2: 0.05, 3: 0.6, 4: 0.1, 5: 0.25}}, head=ops.softmax)
    tokens = generator.generate(
        [[1]] * 8, max_new_tokens=1, top_p=0.9, seed=0, num_return_sequences=256
    )
    frequencies = np.bincount(tokens.ravel(), minlength=6) / tokens.size
    close(frequencies, np.array([0, 0, 0, 0.6, 0.1, 0.25]) / 0.95, 0.03)
    assert not frequencies[:3].any()


def test_a_grid_of_source_tokens():
    grid = pe.layers.GridSinePositionEncoding((2, 3))
    model = varied(pe.models.Seq2SeqTransformer, position=(grid, "sine"))
    sources = np.where(SOURCES == 5, 0, SOURCES)  # A masked cell keeps its place.
    tokens, scores = model.generate(sources, 4, 2, end_token_id=None, return_scores=True)
    inputs = {"encoder_token_ids": sources, "decoder_token_ids": fed(STARTS, tokens)}
    check_scores(model(inputs), tokens, scores)


def test_without_pad_and_end_ids_rows_are_filled_with_minus_one():
    generator = markov({1: {0: 1.0}, 0: {1: 1.0}}, pad_token_id=None, end_token_id=None)
    expected = [[0, -1, -1], [1, 0, 1]]
    assert generator.generate([[1], [0]], max_new_tokens=[1, 3]).tolist() == expected
    steps = generator.stream([[1], [0]], max_new_tokens=[1, 3])
    assert np.stack(list(steps), axis=1).tolist() == expected


def test_a_list_is_read_whole_where_the_pad_id_is_the_end_id():
    model = varied(pe.models.CausalLM, pad_token_id=2)
    prompts = np.array([[2, 5, 6]])
    tokens, scores = model.generate(prompts.tolist(), 1, return_scores=True)
    logits = model({"token_ids": prompts, "padding_mask": prompts > 0})
    differ(array(logits)[:, -1], array(model(prompts))[:, -1])
    check_scores(logits, tokens, scores)


def test_the_start_id_may_be_the_pad_id():
    model = varied(pe.models.Seq2SeqTransformer, start_token_id=0)
    tokens, scores = model.generate(SOURCES, 4, end_token_id=None, return_scores=True)
    inputs = {"encoder_token_ids": SOURCES, "decoder_token_ids": fed(0 * STARTS, tokens)}
    logits = model({**inputs, "decoder_padding_mask": np.ones((2, 4), bool)})
    close(model(inputs), logits)
    check_greedy(logits, tokens)
    check_scores(logits, tokens, scores)
