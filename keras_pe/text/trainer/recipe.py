from dataclasses import dataclass

import keras

from keras_pe import arguments
from keras_pe.models import Seq2SeqTransformer
from keras_pe.text.translator import MAX_LINE_TOKENS
from keras_pe.training.optimizer import BlockMuon

_PRECISIONS = ("float32", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16")


@dataclass(frozen=True)
class Recipe:
    """How to train a translator. The defaults suit tens of thousands of pairs on a CPU.

    Attributes:
        minutes: Time for the whole run, compilation included. Default: 20, unless `steps` is set.
        steps: The most steps. Default: 100 epochs, and no fewer than 1,000 steps.
        vocabulary_size: The most BPE tokens, shared by both languages.
        num_layers: Blocks in the encoder, and in the decoder.
        num_heads: Attention heads.
        hidden_dim: Width of the model.
        intermediate_dim: Width of the feed-forward networks.
        dropout: Dropout rate. Attention weights have none.
        position: The position scheme.
        learning_rate: The peak rate.
        weight_decay: Each step shrinks kernels and tables by this times the rate.
        label_smoothing: Share of probability spread over the vocabulary.
        batch_tokens: Size of a batch.
        max_tokens: Pairs with a longer side are skipped and counted.
        precision: `"float16"` or `"bfloat16"` computes in that type, with float32 weights.
        seed: Seed of the weights, the dropout and the order of the data.
    """

    minutes: float | None = None
    steps: int | None = None
    vocabulary_size: int = 6000
    num_layers: int = 4
    num_heads: int = 4
    hidden_dim: int = 128
    intermediate_dim: int = 256
    dropout: float = 0.2
    position: str | None = "sine"
    learning_rate: float = 0.005
    weight_decay: float = 0.1
    label_smoothing: float = 0.1
    batch_tokens: int = 2048
    max_tokens: int = 256
    precision: str = "float32"
    seed: int = 0

    def __post_init__(self) -> None:
        if self.minutes is not None:
            arguments.positive("minutes", self.minutes)
        arguments.optional_integer("steps", self.steps)
        arguments.positive("learning_rate", self.learning_rate)
        arguments.rate("weight_decay", self.weight_decay)
        arguments.rate("label_smoothing", self.label_smoothing)
        arguments.integer("batch_tokens", self.batch_tokens)
        arguments.integer("max_tokens", self.max_tokens, 1, MAX_LINE_TOKENS - 1)
        arguments.choice("precision", self.precision, _PRECISIONS)
        arguments.integer("seed", self.seed, 0, 2**31 - 1)

    @property
    def seconds(self) -> float | None:
        minutes = 20 if self.minutes is None and self.steps is None else self.minutes
        return None if minutes is None else 60 * minutes

    def optimizer(self, model: keras.Model) -> keras.optimizers.Optimizer:
        decay = {"weight_decay": self.weight_decay, "adam_weight_decay": self.weight_decay}
        optimizer = BlockMuon(0.0, adam_beta_2=0.98, epsilon=1e-8, **decay)
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
        return optimizer

    def model(self, vocabulary_size: int) -> Seq2SeqTransformer:
        return Seq2SeqTransformer(
            vocabulary_size,
            self.num_layers,
            self.num_heads,
            self.hidden_dim,
            self.intermediate_dim,
            self.dropout,
            self.position,
            attention_dropout=0.0,
            max_length=MAX_LINE_TOKENS,
        )
