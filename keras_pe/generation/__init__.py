"""The decoding loop and its search strategies."""

from keras_pe.export.generator import export_generator
from keras_pe.generation.generator import Generator
from keras_pe.generation.logit_rules import Progress
from keras_pe.generation.options import SearchOptions

__all__ = ["Generator", "Progress", "SearchOptions", "export_generator"]
