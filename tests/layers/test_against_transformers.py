"""Formulas and real checkpoints, against the `transformers` library."""

import functools

import keras
import numpy as np
import pytest
import torch

from keras_pe import layers
from tests.helpers import array, close

pytestmark = pytest.mark.once
TEXTS = [
    "The dog bites the man, and then the man, who had not expected it, bites the dog.",
    "Word order matters.",
]


@pytest.fixture(scope="module")
def hf():
    import transformers

    return transformers


@pytest.mark.parametrize(
    "theirs, ours",
    [
        ({"rope_type": "linear", "factor": 4.0}, {"scaling_factor": 4}),
        # At twice the trained length, their dynamic NTK is the static one with 2 * 3 - 2 = 4.
        ({"rope_type": "dynamic", "factor": 3.0}, {"rope_type": "ntk", "scaling_factor": 4}),
        ({"rope_type": "yarn", "factor": 4.0}, {"rope_type": "yarn", "scaling_factor": 4}),
        (
            {"rope_type": "yarn", "factor": 4.0, "truncate": False},
            {"rope_type": "yarn", "scaling_factor": 4, "truncate": False},
        ),
        (
            {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
            {"rope_type": "llama3", "scaling_factor": 4},
        ),
    ],
)
def test_scaled_rotary(hf, theirs, ours):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if theirs["rope_type"] in ("yarn", "llama3"):
        theirs = {**theirs, "original_max_position_embeddings": 512}
    config = hf.LlamaConfig(
        head_dim=64, max_position_embeddings=2048, rope_parameters={"rope_theta": 5e4, **theirs}
    )
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[theirs["rope_type"]](config, seq_len=4096)
    layer = layers.RotaryEmbedding(5e4, original_max_position_embeddings=512, **ours)
    unit = np.repeat([[[1.0, 0.0]]], 32, axis=-1).astype("float32")
    cos, sin = array(layer(unit, start_index=1)).reshape(2, 32)
    np.testing.assert_allclose(np.arctan2(sin, cos), frequencies.numpy(), rtol=1e-5)
    close(np.hypot(sin, cos), np.full(32, amplitude))


@pytest.mark.parametrize("bidirectional", [True, False])
@pytest.mark.parametrize("buckets, distance", [(32, 128), (64, 256), (8, 20), (320, 800)])
def test_t5_buckets(bidirectional, buckets, distance):
    from transformers.models.t5.modeling_t5 import T5Attention

    offsets = np.arange(-1000, 1001)
    theirs = T5Attention._relative_position_bucket(
        torch.tensor(offsets), bidirectional, buckets, distance
    )
    ours = layers.RelativePositionBias(2, buckets, distance, bidirectional).buckets(offsets)
    assert ours.tolist() == theirs.tolist()


@pytest.mark.parametrize("heads", [1, 2, 3, 8, 12, 112])
def test_alibi_slopes(heads):
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    theirs = build_alibi_tensor(torch.ones(1, 2), heads, torch.float32)[:, 0, 1]
    close(-array(layers.AlibiBias()(np.zeros((1, heads, 1, 2))))[0, :, 0, 0], theirs.numpy())


def load(hf, kind, name, side="right"):
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    model = kind.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    return model, batch["input_ids"], batch["attention_mask"]


def put(layer, *tensors):
    pairs = zip(layer.weights, tensors, strict=True)
    layer.set_weights([tensor.numpy().reshape(weight.shape) for weight, tensor in pairs])
    return layer


def linear(module):
    return [module.weight.T] + ([] if module.bias is None else [module.bias])


def block(kind, width, attention, norms, denses, *sizes, **options):
    layer = kind(*sizes, kernel_initializer="zeros", **options)
    layer.build((None, None, width))
    put(layer._self_attention_layer, *attention)
    put(layer._self_attention_layer_norm, *norms[0].parameters())
    put(layer._feedforward_layer_norm, *norms[1].parameters())
    for name, tensors in denses.items():
        put(getattr(layer, f"_feedforward_{name}_dense"), *tensors)
    return layer


def normalized(kind, module, epsilon, x):
    layer = kind(epsilon=epsilon)
    layer.build(x.shape)
    return put(layer, *module.parameters()).call(x)


def embedding(tokens, positions):
    layer = layers.TokenAndPositionEmbedding(
        len(tokens), *positions.shape, embeddings_initializer="zeros"
    )
    layer.build((None, None))
    return put(layer, tokens, positions)


def agree(ours, theirs, mask):
    real = mask.numpy().astype(bool)
    assert np.abs(array(ours)[real] - theirs.numpy()[real]).max() < 1e-3


@pytest.mark.checkpoint
def test_minilm(hf):
    model, ids, mask = load(hf, hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2")
    e = model.embeddings
    x = embedding(
        e.word_embeddings.weight + e.token_type_embeddings.weight[0], e.position_embeddings.weight
    )(ids.numpy())
    x = normalized(keras.layers.LayerNormalization, e.LayerNorm, 1e-12, x)
    for b in model.encoder.layer:
        a = b.attention
        x = block(
            layers.TransformerEncoder,
            384,
            [
                t
                for m in (a.self.query, a.self.key, a.self.value, a.output.dense)
                for t in linear(m)
            ],
            (a.output.LayerNorm, b.output.LayerNorm),
            {"intermediate": linear(b.intermediate.dense), "output": linear(b.output.dense)},
            *(1536, 12),
            activation="gelu",
            layer_norm_epsilon=1e-12,
        )(x, mask.numpy())
    agree(x, model(ids, mask).last_hidden_state, mask)


@pytest.mark.checkpoint
def test_distilgpt2_with_caches(hf):
    model, ids, mask = load(hf, hf.AutoModelForCausalLM, "distilbert/distilgpt2")
    body, blocks = model.transformer, []
    embed = embedding(body.wte.weight, body.wpe.weight)
    for b in body.h:
        fused = zip(b.attn.c_attn.weight.chunk(3, 1), b.attn.c_attn.bias.chunk(3), strict=True)
        blocks.append(
            block(
                layers.TransformerDecoder,
                768,
                [*(t for pair in fused for t in pair), *b.attn.c_proj.parameters()],
                (b.ln_1, b.ln_2),
                {"intermediate": b.mlp.c_fc.parameters(), "output": b.mlp.c_proj.parameters()},
                *(3072, 12),
                activation=functools.partial(keras.activations.gelu, approximate=True),
                normalize_first=True,
            )
        )
    length, logits = ids.shape[1], []
    caches = [np.zeros((2, 2, length, 12, 64), "float32")] * len(blocks)
    for start, end in ((0, length - 2), (length - 2, length - 1), (length - 1, length)):
        x = embed(ids.numpy()[:, start:end], start_index=start)
        for i, layer in enumerate(blocks):
            x, caches[i] = layer(
                x, self_attention_cache=caches[i], self_attention_cache_update_index=start
            )
        x = normalized(keras.layers.LayerNormalization, body.ln_f, 1e-5, x)
        logits.append(array(embed.token_embedding(x, reverse=True)))
    agree(np.concatenate(logits, 1), model(ids, attention_mask=mask).logits, mask)


@pytest.mark.checkpoint
def test_smollm2_with_left_padding(hf):
    model, ids, mask = load(
        hf, hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", "left"
    )
    body, config = model.model, model.config
    rotary = layers.RotaryEmbedding(config.rope_parameters["rope_theta"])
    x = body.embed_tokens(ids).numpy()
    for b in body.layers:
        a, mlp = b.self_attn, b.mlp
        x = block(
            layers.TransformerDecoder,
            576,
            [m.weight.T for m in (a.q_proj, a.k_proj, a.v_proj, a.o_proj)],
            (b.input_layernorm, b.post_attention_layernorm),
            {
                "intermediate": linear(mlp.gate_proj),
                "linear": linear(mlp.up_proj),
                "output": linear(mlp.down_proj),
            },
            *(1536, 9),
            activation="silu",
            normalize_first=True,
            position=rotary,
            num_key_value_heads=3,
            normalization="rms",
            gated=True,
            use_bias=False,
        )(x, decoder_padding_mask=mask.numpy())
    x = normalized(keras.layers.RMSNormalization, body.norm, config.rms_norm_eps, x)
    theirs = model(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(0)).logits
    agree(array(x) @ model.lm_head.weight.numpy().T, theirs, mask)


@pytest.mark.checkpoint
def test_t5_encoder(hf):
    model, ids, mask = load(hf, hf.T5EncoderModel, "google-t5/t5-small")
    shared, x = layers.RelativePositionBias(8), model.shared(ids).numpy()
    shared.build((None, 8, None, None))
    put(shared, model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias.weight)
    for first, second in (b.layer for b in model.encoder.block):
        a, mlp = first.SelfAttention, second.DenseReluDense
        x = block(
            layers.TransformerEncoder,
            512,
            [
                a.q.weight.T * 64**0.5,
                a.k.weight.T,
                a.v.weight.T,
                a.o.weight.T,
            ],  # T5 does not scale.
            (first.layer_norm, second.layer_norm),
            {"intermediate": linear(mlp.wi), "output": linear(mlp.wo)},
            *(2048, 8),
            layer_norm_epsilon=1e-6,
            normalize_first=True,
            position=shared,
            normalization="rms",
            use_bias=False,
        )(x, mask.numpy())
    x = normalized(keras.layers.RMSNormalization, model.encoder.final_layer_norm, 1e-6, x)
    agree(x, model(ids, mask).last_hidden_state, mask)
