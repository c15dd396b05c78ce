"""The faults that a trace points out."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from keras import ops

from keras_pe.backend import Tensor
from keras_pe.inspect.recorder import Recorder
from keras_pe.inspect.steps import Step
from keras_pe.keras_compat.masks import with_mask


def first_nan(steps: Sequence[Step]) -> Iterator[str]:
    overflow = ""
    for step in steps:
        if step.value.dtype.kind != "f":
            continue
        if np.isnan(step.value).any():
            yield f"The first NaN is in {step.name}.{overflow}"
            return
        if not overflow and np.isinf(step.value).any():
            overflow = f" Before it, {step.name} holds an infinity."


def lost_mask(recorded: Recorder, run: Callable[[Recorder], None]) -> Iterator[str]:
    """Finds the first attention that has no padding mask, yet reads padding.

    A missing mask may be right: the sequence may be another one, or its padding may be hidden in
    some other way. So `run` repeats the pass with noise in the padding, to see where it arrives.
    """
    if not recorded.padded or not recorded.unmasked:
        return
    noisy = Recorder(_with_noise)
    run(noisy)
    noisy_values = {step.name: step.value for step in noisy.steps}
    for start in recorded.unmasked:
        keys, weights = (_next(recorded.steps[start:], label) for label in ("key heads", "weights"))
        earlier = [(index, padding) for index, padding in recorded.padded if index < start]
        if not earlier or keys is None or weights is None:
            continue
        again = noisy_values.get(keys.name)
        if again is None or again.shape != keys.shape:  # The noise sent the pass another way.
            continue
        same = np.isclose(keys.value, again, atol=1e-5, equal_nan=True)
        reached = ~same.all(axis=(1, 3))  # (batch, keys)
        if _mixes(weights.value > 0, reached[:, None, None, :]):
            alike = [pair for pair in earlier if np.array_equal(pair[1], reached)]
            carrier = recorded.steps[(alike or earlier)[-1][0]]
            yield (
                f"The padding mask was lost before {keys.layer}, which attends to padding. The "
                f"last step to carry it is {carrier.name}. Inside a `call`, a bare `+` or `*` "
                "drops a mask, as does a layer without `supports_masking`. "
                "Use AddPositions, or pass the block its mask."
            )
            return


def _next(steps: Sequence[Step], label: str) -> Step | None:
    return next((step for step in steps if step.label.partition(" #")[0] == label), None)


def _mixes(seen: np.ndarray, padding: np.ndarray) -> bool:
    """Whether a query sees padding, other than padding that keeps to a segment of its own."""
    sees_the_rest = (seen & ~padding).any(axis=-1) | padding.all(axis=-1)
    return bool(((seen & padding).any(axis=-1) & sees_the_rest).any())


def _with_noise(x: Tensor, mask: Tensor) -> Tensor:
    noise = ops.cast(np.random.default_rng(0).normal(size=x.shape[-1]).astype("float32"), x.dtype)
    return with_mask(ops.where(ops.cast(mask, "bool")[..., None], x, x + noise), mask)
