"""KerasHub's cache format: one tensor `(batch, 2, slots, heads, head_dim)` and an index."""

from typing import Any, Self

from keras import ops

from keras_pe import arguments, backend
from keras_pe.backend import Tensor, swap_heads
from keras_pe.layers.checks import ValueChecks
from keras_pe.layers.masks import both

#: The key stored for a padding token, by which later steps know to skip its slot. It is exact in
#: every float dtype.
PADDING_KEY = -32768.0


class StackedCache:
    """One call's view of a cache: where the new tokens go, and which slots hold a real token."""

    hides_padding = True

    @classmethod
    def open(cls, name: str, index_name: str, tensor: Any, index: Any, *rest: Any) -> Self | None:
        """The cache in the call arguments of these two names, if there is one."""
        if tensor is None and index is not None:
            arguments.refuse(index_name, index, f"None where there is no `{name}`")
        return None if tensor is None else cls(name, index_name, tensor, index, *rest)

    def __init__(
        self,
        name: str,
        index_name: str,
        tensor: Tensor,
        index: Any,
        attention: Any,
        x: Tensor,
        checks: ValueChecks,
    ) -> None:
        self.name, self._index_name, self._checks = name, index_name, checks
        if attention.value_dim != attention.key_dim:
            arguments.refuse("value_dim", attention.value_dim, "`key_dim` in a layer with a cache")
        self.tensor = ops.cast(tensor, x.dtype)
        arguments.shape(
            name,
            self.tensor.shape,
            batch=x.shape[0],
            keys_and_values=2,
            slots=None,
            heads=attention.num_key_value_heads,
            head_dim=attention.key_dim,
        )
        self._writes = index is not None
        self.index = self._integer(index)
        self.length, self.size = backend.size(x, 1), backend.size(self.tensor, 2)
        self.slots = backend.arange(ops.shape(self.tensor)[2])
        self._new = (self.slots >= self.index) & (self.slots < self.index + self.length)
        self._mask: Tensor | None = None
        if self._writes:
            self._require_room()

    def _integer(self, index: Any) -> int | Tensor:
        if index is None or isinstance(index, int):
            return index or 0
        tensor = ops.convert_to_tensor(index)
        if backend.is_float(tensor) or any(size not in (1, None) for size in tensor.shape):
            arguments.refuse(self._index_name, index, "one integer")
        return ops.reshape(ops.cast(tensor, "int32"), ())

    def _require_room(self) -> None:
        def message() -> str:
            return (
                f"`{self.name}` has {self.size} slots, so it cannot take {self.length} token(s) "
                f"from `{self._index_name}`={self.index}."
            )

        self._checks.require(self.length <= self.size, message)
        self._checks.require(self.index >= 0, message)
        self._checks.require(self.index + self.length <= self.size, message)

    def new_slots(self, x: Tensor) -> Tensor:
        """The slot of each new token."""
        slots = backend.arange(ops.shape(x)[1]) + self.index
        return ops.clip(slots, 0, self.size - 1)

    def key_mask(self, padding_mask: Tensor | None) -> Tensor:
        """`(batch, slots)`: which slots hold a real token once the new ones are written.

        `padding_mask` covers the new tokens or the whole cache.
        """
        first_head = self.tensor[:, 0, :, 0]
        real = ops.any(ops.not_equal(first_head, PADDING_KEY), axis=-1)
        if self._writes:
            real = (real & (self.slots < self.index)) | self._new
        else:
            # With no index, only zeros tell that a slot was never written.
            filled = ops.any(ops.not_equal(self.tensor, 0), axis=(1, 3, 4))
            real = real & (filled | ops.equal(self.length, self.size))
        if padding_mask is not None:
            covered = self._new | self._covers_all(padding_mask)
            real = both(real, self.per_slot(padding_mask) | ~covered)
        self._mask = real
        return real

    def per_slot(self, values: Tensor) -> Tensor:
        """`values` for the new tokens or the whole cache, as `(batch, slots)`."""
        start = ops.where(self._covers_all(values), 0, self.index)
        return backend.take(
            values, ops.clip(self.slots - start, 0, backend.size(values, 1) - 1), axis=1
        )

    def require_whole(self, name: str, values: Tensor) -> None:
        self._checks.require(
            backend.size(values, 1) == self.size,
            lambda: (
                f"Earlier tokens need `{name}` too, so it must cover all {self.size} slots of "
                f"`{self.name}`. Received shape {tuple(values.shape)}."
            ),
        )

    def _covers_all(self, values: Tensor) -> Tensor:
        return ops.equal(backend.size(values, 1), self.size)

    def fetch(self) -> tuple[Tensor, Tensor] | None:
        return None if self._writes else self._split()

    def update(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = swap_heads(keys), swap_heads(values)
        real = ops.expand_dims(backend.take(self._mask, self.new_slots(keys), axis=1), (2, 3))
        keys = ops.where(real, keys, ops.cast(PADDING_KEY, keys.dtype))
        self.tensor = backend.with_slice(self.tensor, self.index, ops.stack([keys, values], 1), 2)
        return self._split()

    def _split(self) -> tuple[Tensor, Tensor]:
        """Keys and values, with zeros in the slots whose contents could spoil a weight of zero."""
        real = ops.expand_dims(self._mask, (2, 3))
        keys, values = (
            swap_heads(backend.zero_unless(real, x)) for x in ops.unstack(self.tensor, 2, 1)
        )
        return keys, values
