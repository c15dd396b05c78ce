"""BLEU and chrF of a model folder on a test set."""

from dataclasses import dataclass

from sacrebleu.metrics import BLEU, CHRF

from keras_pe import arguments
from keras_pe.text.data.columns import Columns
from keras_pe.text.data.corpus import layout_for, stream_pairs
from keras_pe.text.data.lines import MAX_LINE_CHARACTERS, FilePath
from keras_pe.text.translator import NUM_BEAMS, Translator


@dataclass(frozen=True)
class Scores:
    bleu: float
    chrf: float
    sentences: int
    bleu_signature: str  #: sacreBLEU's record of how BLEU was computed.


def evaluate(
    model_folder: FilePath,
    source: FilePath,
    reference: FilePath | None = None,
    num_beams: int = NUM_BEAMS,
    tokenize: str = "13a",
    *,
    columns: Columns | None = None,
    header: bool | None = None,
) -> Scores:
    """Translates `source` and scores it against `reference` with sacreBLEU.

    Args:
        model_folder: What `train` wrote.
        source: Source sentences, one per line; or, without `reference`, a file of pairs:
            tab-separated, CSV or JSON Lines.
        reference: Their translations, line by line.
        num_beams: 1 is greedy search.
        tokenize: sacreBLEU's tokenizer. Use `"none"` for files that are already tokenised.
        columns: The source and reference columns of a file of pairs, as for `read_pairs`.
        header: Whether that file begins with a header, as for `read_pairs`.
    """
    arguments.choice("tokenize", tokenize, ("13a", "none", "intl", "char", "zh"))
    layout = layout_for(columns, header, reference is None)
    pairs = list(stream_pairs(source, reference, layout=layout))
    # No pair is skipped, or the score would be that of another test set.
    for number, pair in enumerate(pairs, 1):
        for file, sentence in zip((source, reference or source), pair, strict=True):
            if len(sentence) > MAX_LINE_CHARACTERS:
                raise ValueError(
                    f"{file}, sentence {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} "
                    "characters. Put one sentence on each line."
                )
    sources, references = zip(*pairs, strict=True)
    outputs = Translator.load(model_folder).translate(sources, num_beams)
    bleu = BLEU(tokenize=tokenize, force=tokenize == "none")
    return Scores(
        bleu.corpus_score(outputs, [references]).score,
        CHRF().corpus_score(outputs, [references]).score,
        len(pairs),
        str(bleu.get_signature()),
    )
