"""Batches of sentence pairs: grouped by length, then packed."""

from collections.abc import Iterator, Sequence

import numpy as np

from keras_pe.training.packing import fill_rows, lay_out

Batch = tuple[dict[str, np.ndarray], np.ndarray]
_NARROWEST = 64


class PairBatches:
    """Inputs and labels for `Seq2SeqTransformer`, in very few shapes and almost unpadded.

    Pairs are grouped by length into rows of up to 64, 128, 256... tokens, several to a row.

    Args:
        pairs: Token ids of each source, and of its target from the start token to the end token.
        batch_tokens: Rows times their width in a batch.
    """

    def __init__(self, pairs: Sequence[tuple[list[int], list[int]]], batch_tokens: int) -> None:
        self._sources = [source for source, _ in pairs]
        self._inputs = [target[:-1] for _, target in pairs]
        self._labels = [target[1:] for _, target in pairs]
        self._lengths = np.array([(len(source), len(target) - 1) for source, target in pairs])
        self._batch_tokens = batch_tokens
        longest = self._lengths.max(axis=1)
        classes = np.ceil(np.log2(np.maximum(longest / _NARROWEST, 1)))
        self._groups = [np.flatnonzero(classes == value) for value in np.unique(classes)]
        self.target_tokens = int(self._lengths[:, 1].sum())

    def epoch(self, random: np.random.Generator | None = None) -> Iterator[Batch]:
        """Every pair once, shuffled if `random` is given."""
        plan = []
        for group in self._groups:
            width = -(-int(self._lengths[group].max()) // 8) * 8
            order = group if random is None else random.permutation(group)
            rows = max(self._batch_tokens // width, 1)
            plan += [(batch, width) for batch in fill_rows(self._lengths, order, rows, width)]
        for index in range(len(plan)) if random is None else random.permutation(len(plan)):
            yield self._batch(*plan[index])

    def _batch(self, rows: list[list[int]], width: int) -> Batch:
        inputs = {}
        for side, sequences in (("encoder", self._sources), ("decoder", self._inputs)):
            inputs[f"{side}_token_ids"], inputs[f"{side}_segment_ids"] = lay_out(
                sequences, rows, width
            )
        return inputs, lay_out(self._labels, rows, width)[0]
