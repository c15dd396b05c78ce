"""What any model needs to train: a loss, a metric, an optimizer, packing and masking."""

from keras_pe.training.loss import TokenCrossEntropy
from keras_pe.training.masking import mask_tokens
from keras_pe.training.optimizer import BlockMuon
from keras_pe.training.packing import pack
from keras_pe.training.perplexity import Perplexity

__all__ = ["BlockMuon", "Perplexity", "TokenCrossEntropy", "mask_tokens", "pack"]
