"""Position schemes and Transformer blocks."""

from keras_pe.layers.blocks.decoder import TransformerDecoder
from keras_pe.layers.blocks.encoder import TransformerEncoder
from keras_pe.layers.blocks.stack import TransformerStack
from keras_pe.layers.embeddings.token_and_position_embedding import TokenAndPositionEmbedding
from keras_pe.layers.lora import enable_lora, merge_lora
from keras_pe.layers.positions.add_positions import AddPositions
from keras_pe.layers.positions.alibi_bias import AlibiBias
from keras_pe.layers.positions.grid_position_embedding import GridPositionEmbedding
from keras_pe.layers.positions.grid_rotary_embedding import GridRotaryEmbedding
from keras_pe.layers.positions.grid_sine_position_encoding import GridSinePositionEncoding
from keras_pe.layers.positions.position_embedding import PositionEmbedding
from keras_pe.layers.positions.relative_position_bias import RelativePositionBias
from keras_pe.layers.positions.resizing import set_rotary_scaling, transfer_weights
from keras_pe.layers.positions.resolve import resolve_positions
from keras_pe.layers.positions.rotary_embedding import RotaryEmbedding
from keras_pe.layers.positions.scheme import PositionScheme
from keras_pe.layers.positions.sine_position_encoding import SinePositionEncoding

__all__ = [
    "AddPositions",
    "AlibiBias",
    "GridPositionEmbedding",
    "GridRotaryEmbedding",
    "GridSinePositionEncoding",
    "PositionEmbedding",
    "PositionScheme",
    "RelativePositionBias",
    "RotaryEmbedding",
    "SinePositionEncoding",
    "TokenAndPositionEmbedding",
    "TransformerDecoder",
    "TransformerEncoder",
    "TransformerStack",
    "enable_lora",
    "merge_lora",
    "resolve_positions",
    "set_rotary_scaling",
    "transfer_weights",
]
