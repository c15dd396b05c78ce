"""What JAX and TensorFlow compile: which sizes, how many blocks, and whether with XLA."""

import keras
import numpy as np
import pytest

import keras_pe as pe
from keras_pe import backend
from keras_pe.generation import generator, loop, runner, shared_blocks
from keras_pe.generation.sizes import Size, Sizes
from tests import reference
from tests.generation.tools import check_greedy, check_scores, fed, real, varied
from tests.helpers import BACKEND, close, randomize

compiles = pytest.mark.skipif(not backend.COMPILES, reason="torch runs the loop eagerly")
PROMPTS = np.array([[3, 4, 5, 6, 7], [11, 9, 8, 3, 5]])


@pytest.fixture
def traced_blocks(monkeypatch):
    blocks, run = [], shared_blocks._run
    monkeypatch.setattr(runner, "FEWEST_SPARED", 1)
    monkeypatch.setattr(shared_blocks, "_run", lambda b, *a: blocks.append(b) or run(b, *a))
    return blocks


@pytest.mark.once
def test_work_of_one_size_is_hardly_padded():
    assert Sizes(10**8, 1).fit(Size(9, 600, 0, 33)) == Size(9, 640, 0, 36)


@pytest.mark.once
def test_a_small_model_compiles_at_most_twice_for_each_power_of_two():
    sizes = Sizes(10**4, 1)
    needed = [Size(rows, length, 0, 20) for rows in range(9, 17) for length in range(33, 65)]
    fitted = list(map(sizes.fit, needed))
    assert (np.array(fitted) >= np.array(needed)).all()
    assert set(fitted) == {Size(9, 36, 0, 20), Size(16, 64, 0, 32)}


@pytest.mark.once
def test_a_size_that_keeps_coming_back_is_compiled():
    sizes = Sizes(10**8, 1)
    sizes.fit(Size(1, 1000, 0, 16))
    lengths = [sizes.fit(Size(1, 600, 0, 16)).prompt for _ in range(10)]
    assert (lengths[0], lengths[-1]) == (1024, 640)


@pytest.mark.once
def test_stages_count_as_a_saving_only_if_most_rows_end_early():
    assert runner._saved_by_stages(np.array([5, 6, 7, 7, 8, 9, 12, 30]), 32) > 0
    assert runner._saved_by_stages(np.full(8, 32), 32) < 0


@compiles
def test_blocks_that_are_alike_are_traced_once_and_the_cache_grows(traced_blocks, monkeypatch):
    monkeypatch.setattr(runner, "FIRST_STAGE", 2)
    model = varied(pe.models.CausalLM, num_layers=4)
    first, _, odd, _ = model.decoder.blocks
    odd.sliding_window = 2
    tokens, scores = model.generate(PROMPTS, 20, end_token_id=None, return_scores=True)
    assert traced_blocks == [first, odd] * 3  # For the prompt, and for two sizes of cache.
    logits = model(fed(PROMPTS, tokens))
    check_greedy(logits, tokens)
    check_scores(logits, tokens, scores)


@compiles
def test_shared_blocks_with_beams_a_source_and_an_adapter_in_one_block(traced_blocks):
    model = varied(pe.models.Seq2SeqTransformer, num_layers=3, position="relative")
    dense = model.decoder.blocks[1]._feedforward_output_dense
    dense.enable_lora(2)
    dense.lora_kernel_b.assign(np.ones(dense.lora_kernel_b.shape))
    tokens, scores = model.generate(PROMPTS, 5, 3, end_token_id=None, return_scores=True)
    assert traced_blocks == model.decoder.blocks[:2] * 2
    inputs = {"encoder_token_ids": PROMPTS, "decoder_token_ids": fed([[1], [1]], tokens)}
    check_scores(model(inputs), tokens, scores)


@pytest.mark.skipif(BACKEND != "tensorflow", reason="only TensorFlow has a loop without XLA")
def test_no_xla_where_keras_would_not_use_it(monkeypatch):
    import tensorflow as tf

    graphs, function = [], tf.function
    monkeypatch.setattr(generator, "allows_xla", lambda: False)
    monkeypatch.setattr(
        tf, "function", lambda *a, **k: graphs.append(function(*a, **k)) or graphs[-1]
    )
    model, rows = varied(pe.models.CausalLM), PROMPTS.tolist()
    assert real(model.generate(rows, 6)) == [reference.greedy(model, row, 6) for row in rows]
    (traced,) = (f for graph in graphs for f in graph._list_all_concrete_functions())
    definition = traced.graph.as_graph_def()
    nodes = [*definition.node, *(n for f in definition.library.function for n in f.node_def)]
    assert not [node.op for node in nodes if node.op.startswith("Xla")]
    assert not traced.function_def.attr["_XlaMustCompile"].b


@compiles
@pytest.mark.parametrize(
    ("spared", "options"), [(1, {"top_p": 0.9, "seed": 1}), (9, {"num_beams": 2})]
)
def test_dropping_finished_rows_changes_no_result(spared, options, monkeypatch):
    monkeypatch.setattr(runner, "FEWEST_SPARED", spared)
    model, kept, take_rows = varied(pe.models.Seq2SeqTransformer, num_layers=2), [], loop.take_rows
    for module in (loop, runner):
        monkeypatch.setattr(module, "take_rows", lambda *a: kept.append(a[0]) or take_rows(*a))
    sources, limits = np.random.default_rng(0).integers(3, 12, (8, 5)), [2, 9, 3, 1, 11, 16, 2, 3]
    options = {**options, "prefix": [[4, 5], [6]] * 4, "end_token_id": None, "return_scores": True}
    tokens, scores = model.generate(sources, limits, **options)
    assert not kept  # So little waste is not worth compiling for.
    monkeypatch.setattr("keras_pe.generation.sizes._WORTH_COMPILING", -np.inf)
    new_tokens, new_scores = model.generate(sources, limits, **options)
    assert kept and all(rows.shape[0] <= 4 for rows in kept)
    assert new_tokens.tolist() == tokens.tolist()
    close(new_scores, scores)


def test_dropping_rows_keeps_nested_masks_and_shared_context(monkeypatch):
    embed, block = keras.layers.Embedding(12, 8, mask_zero=True), pe.layers.TransformerDecoder(8, 2)
    ids = keras.Input((None,), dtype="int32")
    model = randomize(keras.Model(ids, block(embed(ids), embed(ids))), scale=0.7)

    def step(token_ids, cache, named):
        return block.decode(embed(token_ids), cache, named["source"]) @ named["table"]

    def encode(sources, _):
        return {"source": embed(sources), "table": keras.ops.transpose(embed.embeddings)}

    monkeypatch.setattr("keras_pe.generation.sizes._WORTH_COMPILING", -1)
    own = pe.generation.Generator(model, step, encode=encode, end_token_id=None, from_logits=True)
    sources = np.array([[3, 4, 5, 6], [7, 0, 0, 0], [8, 9, 3, 0], [5, 5, 4, 4]])
    tokens, scores = own.generate([[1]] * 4, sources, [1, 6, 1, 1], return_scores=True)
    logits = (
        block(embed(fed([[1]], tokens[1:2])), embed(sources[1:2, :1]))
        @ encode(sources, None)["table"]
    )
    check_scores(logits, tokens[1:2], scores[1:2])
