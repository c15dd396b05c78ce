"""What is measured: the rows of each case."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any

OURS, HUB, PADDED, CT2 = "keras_pe", "KerasHub", "KerasHub-padded", "CTranslate2"
#: `UNCHANGED` is keras_pe itself, greedy and in float32.
TRANSFORMERS, UNCHANGED = "transformers", "keras_pe-unchanged"
#: The settings that each peer may try. The first value is tried first.
SETTINGS = {
    HUB: {"xla": (True, False), "fused": (True, False), "sampler": (False, True)},
    PADDED: {"xla": (True, False)},
    CT2: {"parallel": (False, True)},
    TRANSFORMERS: {},
    UNCHANGED: {},
}
CHECKPOINTS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "t5": "google-t5/t5-small",
    "whisper": "openai/whisper-tiny",
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


@dataclass(frozen=True)
class Row:
    """One comparison.

    Attributes:
        work: A function in `benchmarks.work`, from a contender and parameters to a `Job`.
        label: The parameters that tell the row from the others of its case.
        sizes: Its other parameters.
        peers: The contenders besides keras_pe.
        settings: Those of `SETTINGS` that apply.
        trial: Smaller sizes at which the settings are tried.
        needs: The folders that it reads, by their options.
        cold: Whether only the first call of a new process counts.
        extra: Whether it runs only when its case is named.
        ours: Whether keras_pe takes part.
    """

    work: str
    label: dict[str, Any]
    sizes: dict[str, Any] = field(default_factory=dict)
    peers: tuple[str, ...] = (HUB,)
    settings: tuple[str, ...] = ("xla",)
    trial: dict[str, Any] = field(default_factory=dict)
    needs: tuple[str, ...] = ()
    cold: bool = False
    extra: bool = False
    ours: bool = True

    @property
    def parameters(self) -> dict[str, Any]:
        return self.sizes | self.label


def _shape(vocabulary: int, layers: int, heads: int, width: int, inner: int) -> dict[str, int]:
    return {
        "vocabulary": vocabulary,
        "layers": layers,
        "heads": heads,
        "width": width,
        "inner": inner,
    }


_BLOCK = {"tokens": 2048, "heads": 8, "width": 256, "inner": 1024}
_DECODER = _shape(8000, 3, 8, 256, 1024) | {"length": 32, "steps": 32}
_TRANSLATOR = _shape(6000, 4, 4, 128, 256) | {"tokens": 2048}
_MODELS = {
    "small": _shape(1000, 2, 4, 64, 128) | {"batch": 8, "length": 32},
    "large": _shape(8000, 4, 8, 256, 1024) | {"batch": 8, "length": 256},
}
_POSITIONS = {
    "small": {"batch": 1, "length": 32, "heads": 4, "width": 64},
    "large": {"batch": 8, "length": 512, "heads": 8, "width": 256},
}
_DROP_IN = {
    "vit": _shape(0, 3, 4, 128, 256)
    | {"batch": 32, "length": 81, "steps": 3, "activation": "gelu"},
    "text": _shape(5000, 2, 4, 128, 256)
    | {"batch": 16, "length": 200, "steps": 3, "activation": "relu"},
}
_INFERENCE = ("xla", "fused")


def _model_rows(work: str, task: str, settings: tuple[str, ...], **sizes: int) -> list[Row]:
    return [
        Row(work, {"task": task, "size": size}, shape | sizes, (HUB,), settings, extra=extra)
        for (size, shape), extra in zip(_MODELS.items(), (False, True), strict=True)
    ]


def _pretrained_row(checkpoint: str, batch: int, length: int, steps: int, change: str = "") -> Row:
    sizes = {"checkpoint": checkpoint, "batch": batch, "length": length, "steps": steps}
    label, peer = (sizes | {"change": change}, UNCHANGED) if change else (sizes, TRANSFORMERS)
    return Row("pretrained.generate", label, {"change": "none"}, (peer,), (), extra=True)


#: Each case's description and rows.
CASES: dict[str, tuple[str, list[Row]]] = {
    "train": (
        "translation training through `fit`, in real target tokens per second (needs --data)",
        [
            Row(
                "translation.train",
                {},
                _TRANSLATOR | {"steps": 8},
                (HUB, PADDED),
                trial={"steps": 1},
                needs=("data",),
            )
        ],
    ),
    "block": (
        "one block with padding: forward and backward with dropout 0.1, and inference",
        [
            Row(
                "layers.block",
                {"mode": mode, "kind": kind, "length": length},
                _BLOCK,
                settings=_INFERENCE if mode == "infer" else ("xla",),
                extra=length == 4096 and kind == "encoder",
            )
            for mode, kind, length in product(
                ("train", "infer"), ("encoder", "decoder"), (32, 128, 512, 4096)
            )
        ],
    ),
    "memory": (
        "peak memory of a decoder block in training, with each position scheme",
        [
            Row(
                "layers.block",
                {"scheme": scheme, "length": length},
                _BLOCK | {"mode": "train", "kind": "decoder"},
                (HUB,) if length <= 4096 and scheme == "none" else (),
                cold=True,
                extra=(scheme, length) not in (("none", 2048), ("relative", 16384)),
            )
            for scheme, length in product(
                ("none", "sine", "learned", "rotary", "alibi", "relative"),
                (2048, 4096, 8192, 16384),
            )
        ],
    ),
    "decode": (
        "fixed-length decoding with an encoder-decoder",
        [
            Row(
                "models.decode",
                {"batch": batch, "beams": beams},
                _DECODER,
                (HUB, CT2),
                (*_INFERENCE, "sampler", "parallel"),
            )
            for batch, beams in ((32, 4), (1, 1))
        ],
    ),
    "beams": (
        "beam search with a small encoder-decoder, at sizes that are not powers of two",
        [
            Row(
                "models.decode",
                {"batch": batch, "beams": beams, "length": length, "steps": steps},
                _DECODER,
                settings=(*_INFERENCE, "sampler"),
                extra=True,
            )
            for batch, beams, length, steps in ((19, 5, 21, 37), (5, 3, 43, 23))
        ],
    ),
    "pretrained": (
        "greedy `generate` with published checkpoints, then with top-p or after `quantize`",
        [
            _pretrained_row("smollm2", 1, 20, 32),
            _pretrained_row("smollm2", 1, 600, 16),
            _pretrained_row("smollm2", 9, 40, 32),
            _pretrained_row("t5", 1, 20, 32),
            _pretrained_row("t5", 11, 70, 27),
            _pretrained_row("whisper", 1, 3000, 40),
            _pretrained_row("smollm2", 1, 20, 32, "top_p"),
            _pretrained_row("smollm2", 1, 20, 32, "int8"),
            _pretrained_row("smollm2", 8, 20, 32, "int8"),
        ],
    ),
    "translate": (
        "test2016 with a trained model, text to text (needs --data and --model)",
        [
            Row(
                "translation.translate",
                {"beams": beams},
                {"sentences": 1000},
                (HUB, CT2),
                (*_INFERENCE, "parallel"),
                trial={"sentences": 128},
                needs=("data", "model"),
            )
            for beams in (1, 4)
        ],
    ),
    "startup": (
        "import time on top of Keras, and the first compiled call of a new process",
        [
            Row("startup.load", {"task": "import"}, settings=(), cold=True),
            Row(
                "models.decode",
                {"task": "generate"},
                _DECODER | {"batch": 1, "beams": 1},
                settings=(),
                cold=True,
            ),
            Row(
                "models.language_model",
                {"task": "fit"},
                _MODELS["small"] | {"steps": 1},
                settings=(),
                cold=True,
                extra=True,
            ),
        ],
    ),
    "positions": (
        "each position layer",
        [
            Row("layers.position", {"layer": layer, "size": size}, shape, extra=size == "small")
            for layer in ("sine", "learned", "token", "rotary", "alibi")
            for size, shape in _POSITIONS.items()
        ],
    ),
    "classifier": (
        "a sequence classifier: `fit` and `predict`",
        _model_rows("models.classifier", "fit", ("xla",), steps=4)
        + _model_rows("models.classifier", "predict", _INFERENCE, steps=4),
    ),
    "lm": (
        "a language model: `fit` and greedy `generate`",
        _model_rows("models.language_model", "fit", ("xla",), steps=4)
        + _model_rows("models.language_model", "generate", _INFERENCE, steps=32),
    ),
    "padded": (
        "`fit`, `evaluate` and `predict` on arrays that are a third real tokens",
        [
            Row(
                "models.padded",
                {"model": model, "task": task},
                _MODELS["large"] | {"batch": 32, "length": 96, "steps": 4},
                (HUB,),
                ("xla",) if task == "fit" else _INFERENCE,
            )
            for model in ("SequenceClassifier", "CausalLM", "Seq2SeqTransformer")
            for task in ("fit", "evaluate", "predict")
            if task != "predict" or model == "SequenceClassifier"
        ],
    ),
    "defaults": (
        "a ViT and a text classifier made of drop-in layers, under Keras's default settings",
        [
            Row("drop_in.run", {"model": model, "task": task}, sizes, settings=(), extra=True)
            for model, sizes in _DROP_IN.items()
            for task in ("fit", "predict", "call")
        ],
    ),
    "adapt": (
        "embedding with MiniLM, fine-tuning it, and LoRA on SmolLM2, on padded arrays",
        [
            Row("fine_tuning.adapt", {"task": task}, sizes, (TRANSFORMERS,), (), extra=True)
            for task, sizes in {
                "embed": {"batch": 32, "length": 64, "steps": 8},
                "classify": {"batch": 32, "length": 64, "steps": 4},
                "lora": {"batch": 8, "length": 96, "steps": 2},
            }.items()
        ],
    ),
    "export": (
        "a classifier as a SavedModel with dynamic batch and length (not from torch)",
        _model_rows("models.classifier", "serve", ("fused",), steps=1),
    ),
    "quality": (
        "KerasHub's greedy BLEU on test2016 after `--set minutes=20` of training (needs --data)",
        [
            Row(
                "translation.quality",
                {"minutes": 20},
                _TRANSLATOR | {"sentences": 1000},
                settings=(),
                needs=("data",),
                cold=True,
                extra=True,
                ours=False,
            )
        ],
    ),
}

#: The largest sizes under `--quick`.
QUICK = _shape(300, 1, 2, 16, 32) | {
    "batch": 2,
    "length": 16,
    "tokens": 128,
    "steps": 2,
    "sentences": 4,
    "minutes": 0.1,
}
