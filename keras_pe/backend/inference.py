"""Running inference functions: compiled, or eagerly with little overhead."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial, wraps
from itertools import chain, islice
from typing import Any

import keras

from keras_pe.backend.tensors import COMPILES, NAME, Tensor, on_cpu

if NAME == "jax":
    import jax
elif NAME == "tensorflow":
    import tensorflow as tf
elif NAME == "torch":
    import torch

_THREADS = 2


class _Call(threading.local):
    results: dict[Any, Any] | None = None


_CALL = _Call()


def compile_function(
    function: Callable[..., Any], variables: Sequence[Any]
) -> Callable[[], Callable[..., Any]]:
    """Compiles an inference function. Each call of the result gives it with the present weights."""
    if NAME == "tensorflow":
        graph = tf.function(function, jit_compile=True, autograph=False)
        return lambda: graph
    if NAME == "jax":

        @jax.jit
        def stateless(values: list[Tensor], *arguments: Any) -> Any:
            with keras.StatelessScope(state_mapping=list(zip(variables, values, strict=True))):
                return function(*arguments)

        return lambda: partial(stateless, [v.value for v in variables])

    def eager(*arguments: Any) -> Any:
        outer, _CALL.results = _CALL.results, {}
        try:
            with torch.no_grad():
                return function(*arguments)
        finally:
            _CALL.results = outer

    return lambda: eager


def once_per_call(read: Callable[..., Any]) -> Callable[..., Any]:
    """Within an eager `compile_function`, remembers what `read` makes of a layer's weights.

    On torch, getting at a weight takes longer than a small product with it.
    """
    if COMPILES:
        return read

    @wraps(read)
    def remembering(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or (results := _CALL.results) is None:
            return read(*arguments)
        key = (read, *arguments)
        if key not in results:
            results[key] = read(*arguments)
        return results[key]

    return remembering


def overlaps() -> bool:
    """Whether `overlapped` uses threads: one compiled step is too small to keep a CPU busy."""
    if NAME == "jax" and jax.config.jax_enable_x64:  # It may hold for this thread alone.
        return False
    return COMPILES and on_cpu(None) and keras.distribution.distribution() is None


def overlapped(function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`map`, with two calls at a time where that is faster."""
    items = iter(items)
    first = list(islice(items, 2))
    if len(first) < 2 or not overlaps():
        yield from map(function, chain(first, items))
        return
    # Keras keeps its dtype policy per thread.
    inherit = partial(keras.config.set_dtype_policy, keras.config.dtype_policy())
    pool, pending = ThreadPoolExecutor(_THREADS, initializer=inherit), deque[Future[Any]]()
    try:
        for item in chain(first, items):
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * _THREADS:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
