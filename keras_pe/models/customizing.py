"""Whether a user's own code runs inside a model. The shortcuts of `fit` must not be seen by it."""

from typing import Any

_LIBRARIES = "keras", "keras_pe", "tensorflow", "torch", "builtins"
#: The methods that are given the outputs of a step.
READERS = "call", "__call__", "compute_loss", "compute_metrics", "train_step", "test_step"


def overrides(part: Any, *methods: str) -> bool:
    """Whether a subclass, a mixin or an assignment gives `part` its own version of any of these."""
    foreign = [c for c in type(part).__mro__ if c.__module__.partition(".")[0] not in _LIBRARIES]
    return any(name in vars(owner) for owner in (part, *foreign) for name in methods)


def has_hooks(part: Any) -> bool:
    """Whether torch shows its inputs or outputs to a function of the user's."""
    return bool(getattr(part, "_forward_hooks", None) or getattr(part, "_forward_pre_hooks", None))
