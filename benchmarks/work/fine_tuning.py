"""Training and embedding with published checkpoints, on random rows that are mostly padding.

`transformers` gets each batch cut to its longest row, and torch's fused Adam.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import numpy as np

import keras_pe as pe
from benchmarks.cases import CHECKPOINTS, OURS
from benchmarks.work import tools
from benchmarks.worker import Job

_MINILM, _SMOLLM = CHECKPOINTS["minilm"], CHECKPOINTS["smollm2"]
_RANK = 8


def adapt(side: str, p: SimpleNamespace) -> Job:
    real = np.concatenate([tools.mostly_padding(p, seed) for seed in range(p.steps)])
    ids = np.random.default_rng(0).integers(1000, 30_000, real.shape) * real
    labels = np.where(real, np.roll(ids, -1, 1), -100) if p.task == "lora" else ids[:, 0] % 2
    return (_ours if side == OURS else _theirs)(p, ids, labels)


def _ours(p: SimpleNamespace, ids: np.ndarray, labels: np.ndarray) -> Job:
    options = {"batch_size": p.batch, "verbose": 0}
    if p.task == "embed":
        run = partial(pe.from_pretrained(_MINILM).predict, ids, **options)
        return Job(run, lambda hidden: [hidden[ids > 0]], tunable=False)
    if p.task == "lora":
        model = pe.from_pretrained(_SMOLLM, pad_token_id=0)
        pe.layers.enable_lora(model, _RANK)
    else:
        model = pe.from_pretrained(_MINILM, num_classes=2)
    model.compile(keras.optimizers.Adam(1e-5))
    run = partial(model.fit, ids, labels, shuffle=False, **options)
    return Job(run, lambda _: [], tunable=False)


def _theirs(p: SimpleNamespace, ids: np.ndarray, labels: np.ndarray) -> Job:
    transformers, torch = tools.peer("transformers"), tools.peer("torch")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    batches = []
    for rows, classes in zip(np.split(ids, p.steps), np.split(labels, p.steps), strict=True):
        rows = torch.tensor(rows[:, rows.any(axis=0)])
        targets = rows.where(rows > 0, -100) if p.task == "lora" else torch.tensor(classes)
        batches.append(({"input_ids": rows, "attention_mask": rows > 0}, targets))

    if p.task == "embed":
        model = transformers.AutoModel.from_pretrained(_MINILM)

        @torch.inference_mode()
        def embed() -> list[Any]:
            return [model(**x)[0][x["attention_mask"]].numpy() for x, _ in batches]

        return Job(embed, lambda parts: [np.concatenate(parts)], tunable=False)
    if p.task == "lora":
        model = transformers.AutoModelForCausalLM.from_pretrained(_SMOLLM, dtype=torch.float32)
        _add_adapters(torch, model.requires_grad_(False))
    else:
        model = transformers.AutoModelForSequenceClassification.from_pretrained(_MINILM)
    weights = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, 1e-5, fused=True)

    def train() -> None:
        for x, targets in batches:
            model(**x, labels=targets).loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return Job(train, lambda _: [], tunable=False)


def _add_adapters(torch: Any, model: Any) -> None:
    for name, layer in list(model.named_modules()):
        if name.endswith(("q_proj", "v_proj")):
            sizes = (layer.in_features, _RANK), (_RANK, layer.out_features)
            layer.adapter = torch.nn.Sequential(*(torch.nn.Linear(*n, bias=False) for n in sizes))
            torch.nn.init.zeros_(layer.adapter[1].weight)
            layer.register_forward_hook(lambda layer, x, y: y + layer.adapter(*x))
