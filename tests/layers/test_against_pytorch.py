import numpy as np
import pytest
import torch

from keras_pe import layers
from tests.helpers import array, built, close, normal


def attention_state(name, layer):
    denses = [layer.query_dense, layer.key_dense, layer.value_dense]
    return {
        f"{name}.in_proj_weight": np.concatenate([array(d.kernel).reshape(8, 8).T for d in denses]),
        f"{name}.in_proj_bias": np.concatenate([array(d.bias).ravel() for d in denses]),
        f"{name}.out_proj.weight": array(layer.output_dense.kernel).reshape(8, 8).T,
        f"{name}.out_proj.bias": array(layer.output_dense.bias),
    }


def twin(kind, block, activation):
    state = attention_state("self_attn", block._self_attention_layer)
    norms = [block._self_attention_layer_norm, block._feedforward_layer_norm]
    if kind is torch.nn.TransformerDecoderLayer:
        state |= attention_state("multihead_attn", block._cross_attention_layer)
        norms.insert(1, block._cross_attention_layer_norm)
    for i, norm in enumerate(norms, 1):
        state |= {f"norm{i}.weight": array(norm.gamma), f"norm{i}.bias": array(norm.beta)}
    for i, dense in enumerate(
        [block._feedforward_intermediate_dense, block._feedforward_output_dense], 1
    ):
        state |= {f"linear{i}.weight": array(dense.kernel).T, f"linear{i}.bias": array(dense.bias)}
    module = kind(8, 2, 16, 0.0, activation, batch_first=True, norm_first=block.normalize_first)
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    return module


@pytest.mark.parametrize("normalize_first, activation", [(False, "relu"), (True, "gelu")])
def test_blocks_match_pytorch(normalize_first, activation):
    options = {"activation": activation, "normalize_first": normalize_first}
    encoder = built(layers.TransformerEncoder(16, 2, **options), (2, 5, 8))
    decoder = built(layers.TransformerDecoder(16, 2, **options), (2, 5, 8), (2, 5, 8))
    x, y, real = normal(2, 5, 8), normal(2, 5, 8, seed=1), np.arange(5) < np.array([[5], [3]])
    hidden = torch.tensor(~real)

    theirs = twin(torch.nn.TransformerEncoderLayer, encoder, activation)(
        torch.tensor(x), src_key_padding_mask=hidden
    )
    close(array(encoder(x, real))[real], theirs.detach().numpy()[real])
    theirs = twin(torch.nn.TransformerDecoderLayer, decoder, activation)(
        torch.tensor(y),
        torch.tensor(x),
        tgt_mask=torch.tensor(~np.tri(5, dtype=bool)),
        tgt_key_padding_mask=hidden,
        memory_key_padding_mask=hidden,
    )
    close(
        array(decoder(y, x, real, encoder_padding_mask=real))[real], theirs.detach().numpy()[real]
    )
