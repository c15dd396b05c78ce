"""The training step and the generation loop lower for TPU and CUDA. Nothing is compiled or run."""

import re

import pytest

from tests.distribution.runs import collect

pytestmark = pytest.mark.once
BEAMS = {"num_beams": 2, "no_repeat_ngram_size": 2}
SAMPLING = {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2}
# Model, scheme, length, dtype and search options.
CASES = {
    "sine": ("Seq2SeqTransformer", "sine", 16, "float32", BEAMS),
    "learned": ("CausalLM", "learned", 16, "float32", SAMPLING),
    "rotary": ("CausalLM", "rotary", 16, "mixed_float16", {}),
    "alibi": ("CausalLM", "alibi", 16, "float32", {}),
    "relative, long": ("CausalLM", "relative", 2048, "mixed_bfloat16", {}),
    "none": ("CausalLM", None, 16, "float32", {}),
    "classifier, long": ("SequenceClassifier", "rotary", 2048, "mixed_bfloat16", None),
}


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    return collect("lowering.lower_all", "jax", tmp_path_factory.mktemp("lowering"))


@pytest.mark.parametrize("case", CASES)
def test_lowers_with_static_shapes_and_without_float64_or_the_host(programs, case):
    assert len(programs[case]) == (2 if CASES[case][-1] is None else 4)
    for text in programs[case]:
        assert "stablehlo.dot_general" in text
        types = set(re.findall(r"tensor<([^>]*)>", text))
        assert not [name for name in types if "?" in name or "xf64" in name]
        # With 64 bits switched on, a Python number is a float64 scalar until it is converted.
        uses = set(re.findall(r"stablehlo\.(\w+).*<f64>", text))
        assert uses <= {"constant", "convert"} and "-> tensor<f64>" not in text
        assert not re.findall(r"stablehlo\.(?:send|recv|infeed|outfeed)\b", text)
        assert set(re.findall(r"custom_call @([\w.]+)", text)) <= {"mhlo.topk"}


@pytest.mark.parametrize("case", [case for case in CASES if "long" in case])
def test_a_long_training_step_holds_no_whole_score_matrix(programs, case):
    for text in programs[case][:2]:
        assert "tensor<256x2x2048x4x" in text and "x2048x2048x" not in text
