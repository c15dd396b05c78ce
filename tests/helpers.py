"""Small tools shared by the tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from keras import ops

BACKEND = keras.backend.backend()
ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
SCHEMES = ["sine", "learned", "rotary", "alibi", "relative", None]
BLOCK_SCHEMES = ["rotary", "alibi", "relative", None]
SIZE = {
    "vocabulary_size": 12,
    "num_layers": 1,
    "num_heads": 2,
    "hidden_dim": 8,
    "intermediate_dim": 16,
}
TOLERANCE = {"float32": 3e-5, "mixed_float16": 3e-2, "mixed_bfloat16": 2e-1}

eager_and_compiled = pytest.mark.parametrize("compile_it", [False, True], ids=["eager", "compiled"])


def once(*values):
    """A test's parameters, for a case that does not depend on the backend."""
    return pytest.param(*values, marks=pytest.mark.once)


def array(x):
    if ops.is_tensor(x) or isinstance(x, keras.Variable):
        x = ops.cast(x, "float32") if "float16" in str(x.dtype) else ops.convert_to_tensor(x)
        return x.numpy(force=True) if BACKEND == "torch" else np.asarray(x)
    return np.asarray(x)


def close(actual, expected, tolerance=TOLERANCE["float32"]):
    actual, expected = array(actual), array(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=False)


def differ(first, second):
    assert np.abs(array(first) - array(second)).max() > 1e-3


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


def randomize(layer, seed=0, scale=0.4):
    """Gives every weight, biases and norms too, a value that a wrong formula would show."""
    random = np.random.default_rng(seed)
    for weight in layer.weights:
        centre = weight.name in ("gamma", "scale")
        weight.assign((centre + scale * random.normal(size=weight.shape)).astype("float32"))
    return layer


def built(layer, *shapes, seed=0):
    layer.build(*shapes)
    return randomize(layer, seed)


def run(function, *arguments, compile_it=True):
    """Calls `function` on tensors. Compiled, it cannot see their values."""
    tensors = [ops.convert_to_tensor(argument) for argument in arguments]
    if not compile_it:
        return function(*tensors)
    if BACKEND == "jax":
        import jax

        return jax.jit(function)(*tensors)
    if BACKEND == "tensorflow":
        import tensorflow as tf

        return tf.function(function, jit_compile=True, autograph=False)(*tensors)
    import torch

    torch.compiler.reset()
    return torch.compile(function, backend="eager")(*tensors)


def gradients(layer, loss, x):
    """The gradients of `loss(x)` for `x` and for the layer's trainable weights."""
    x, weights = ops.convert_to_tensor(x), layer.trainable_weights
    if BACKEND == "jax":
        import jax

        def stateless(x, values):
            with keras.StatelessScope(list(zip(weights, values, strict=True))):
                return loss(x)

        first, rest = jax.jit(jax.grad(stateless, (0, 1)))(x, [w.value for w in weights])
        return [array(g) for g in (first, *rest)]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(x)
            value = loss(x)
        found = tape.gradient(value, [x, *weights], unconnected_gradients="zero")
        return [array(tf.convert_to_tensor(g)) for g in found]
    import torch

    inputs = [x.requires_grad_(), *(w.value for w in weights)]
    return [array(g) for g in torch.autograd.grad(loss(x), inputs, materialize_grads=True)]


def python(program, *arguments, without=(), **environment):
    """Runs `program` in a new process, in which the packages `without` cannot be imported."""
    hide = f"import sys; sys.modules.update(dict.fromkeys({list(without)!r}))\n"
    result = subprocess.run(
        [sys.executable, "-c", hide + program, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


def code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def documented_scheme():
    """The class that the manual shows as a user's own scheme."""
    if "docs>ForgetfulBias" not in keras.saving.get_custom_objects():
        [code] = [b for b in code_blocks("docs/position-schemes.md") if "class ForgetfulBias" in b]
        exec(code, {"__name__": "docs"})
    return keras.saving.get_custom_objects()["docs>ForgetfulBias"]
