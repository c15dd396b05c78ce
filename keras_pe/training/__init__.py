"""Loss, batching and packing, and the training loop of the command line."""

from keras_pe.training.loss import TokenCrossEntropy
from keras_pe.training.optimizer import BlockMuon
from keras_pe.training.packing import pack

__all__ = ["BlockMuon", "TokenCrossEntropy", "pack"]
