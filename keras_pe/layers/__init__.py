"""Position schemes and Transformer blocks."""

from keras_pe.layers.adaptation import enable_lora, set_rotary_scaling, transfer_weights
from keras_pe.layers.add_positions import AddPositions
from keras_pe.layers.alibi_bias import AlibiBias
from keras_pe.layers.grid_position_embedding import GridPositionEmbedding
from keras_pe.layers.grid_rotary_embedding import GridRotaryEmbedding
from keras_pe.layers.grid_sine_position_encoding import GridSinePositionEncoding
from keras_pe.layers.position_embedding import PositionEmbedding
from keras_pe.layers.position_scheme import PositionScheme
from keras_pe.layers.positions import resolve_positions
from keras_pe.layers.relative_position_bias import RelativePositionBias
from keras_pe.layers.rotary_embedding import RotaryEmbedding
from keras_pe.layers.sine_position_encoding import SinePositionEncoding
from keras_pe.layers.token_and_position_embedding import TokenAndPositionEmbedding
from keras_pe.layers.transformer_decoder import TransformerDecoder
from keras_pe.layers.transformer_encoder import TransformerEncoder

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
    "enable_lora",
    "resolve_positions",
    "set_rotary_scaling",
    "transfer_weights",
]
