"""What any model needs to train: a loss, an optimizer and packing."""

from keras_pe.training.loss import TokenCrossEntropy
from keras_pe.training.optimizer import BlockMuon
from keras_pe.training.packing import pack

__all__ = ["BlockMuon", "TokenCrossEntropy", "pack"]
