"""What an eager call of `generate` computes only once, where a compiler would hoist it."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch

from keras_pe.backend.generating import CALL, generating


def in_generation() -> bool:
    """Whether a `compile_function` is running eagerly: nothing is exported or differentiated."""
    return not torch.compiler.is_compiling() and CALL.results is not None


def compile_function(
    function: Callable[..., Any], variables: Sequence[Any], xla: bool = True, in_parts: bool = False
) -> Callable[[], Callable[..., Any]]:
    def eager(*arguments: Any) -> Any:
        with generating(), torch.no_grad():
            return function(*arguments)

    return lambda: eager


def once_per_call(read: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(read)
    def remembering(*arguments: Any) -> Any:
        if not in_generation():
            return read(*arguments)
        key, results = (read, *arguments), CALL.results
        if key not in results:
            results[key] = read(*arguments)
        return results[key]

    return remembering


def once_per_step(make: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(make)
    def remembering(owner: Any, *arguments: Any) -> Any:
        if not in_generation():
            return make(owner, *arguments)
        key = make, owner, *(x if isinstance(x, int | str) else None for x in arguments)
        tensors = [x for x in arguments if not isinstance(x, int | str)]
        latest = CALL.results.get(key)
        if latest is None or any(x is not y for x, y in zip(tensors, latest[0], strict=True)):
            latest = CALL.results[key] = tensors, make(owner, *arguments)
        return latest[1]

    return remembering
