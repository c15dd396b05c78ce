"""BLEU and chrF of a model folder on a test set."""

from dataclasses import dataclass

from sacrebleu.metrics import BLEU, CHRF

from keras_pe import arguments
from keras_pe.text.data.corpus import FilePath, read_aligned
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
    reference: FilePath,
    num_beams: int = NUM_BEAMS,
    tokenize: str = "13a",
) -> Scores:
    """Translates `source` and scores it against `reference` with sacreBLEU.

    Args:
        model_folder: What `train` wrote.
        source: Source sentences, one per line.
        reference: Their translations, line by line.
        num_beams: 1 is greedy search.
        tokenize: sacreBLEU's tokenizer. Use `"none"` for files that are already tokenised.
    """
    arguments.choice("tokenize", tokenize, ("13a", "none", "intl", "char", "zh"))
    pairs = read_aligned(source, reference)
    if not pairs:
        raise ValueError(f"{source} and {reference} hold no sentences.")
    sources, references = zip(*pairs, strict=True)
    outputs = Translator.load(model_folder).translate(sources, num_beams)
    bleu = BLEU(tokenize=tokenize, force=tokenize == "none")
    return Scores(
        bleu.corpus_score(outputs, [references]).score,
        CHRF().corpus_score(outputs, [references]).score,
        len(pairs),
        str(bleu.get_signature()),
    )
