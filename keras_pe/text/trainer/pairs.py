"""The token ids of sentence pairs, in one flat array that may be memory-mapped."""

from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class TokenPairs:
    """Each pair is its source, then its target from the start token to the end token.

    Attributes:
        tokens: The ids of all pairs.
        starts: Where each pair begins in `tokens`.
        lengths: `(pairs, 2)`: the steps of the encoder and of the decoder. The decoder has one
            fewer than the target has tokens.
    """

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    @classmethod
    def end_to_end(cls, tokens: np.ndarray, lengths: np.ndarray) -> Self:
        """The pairs that follow each other in `tokens`."""
        sizes = lengths.sum(axis=1, dtype="int64") + 1
        return cls(tokens, np.cumsum(sizes) - sizes, lengths)

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, indices: np.ndarray) -> Self:
        """Some of the pairs. Their tokens are not copied."""
        return type(self)(self.tokens, self.starts[indices], self.lengths[indices])

    def sequences(self) -> tuple[list[np.ndarray], ...]:
        """The sources, the decoder's inputs and the labels, as views of `tokens`."""
        sources, steps = self.lengths.T
        targets = self.starts + sources
        spans = ((self.starts, sources), (targets, steps), (targets + 1, steps))
        return tuple(
            [self.tokens[a:b] for a, b in zip(at.tolist(), (at + size).tolist(), strict=True)]
            for at, size in spans
        )
