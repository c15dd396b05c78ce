"""A generated English-German corpus in which word order decides the meaning."""

import random

_TRAIN_SIZE, _TEST_SIZE = 4000, 200

# Each German noun with its nominative article. None changes its own form in the accusative.
_NOUNS = {
    "dog": "der Hund",
    "man": "der Mann",
    "bird": "der Vogel",
    "fox": "der Fuchs",
    "woman": "die Frau",
    "cat": "die Katze",
    "mouse": "die Maus",
    "goat": "die Ziege",
    "child": "das Kind",
    "horse": "das Pferd",
    "sheep": "das Schaf",
    "pig": "das Schwein",
}
_VERBS = {
    "bites": "beißt",
    "sees": "sieht",
    "chases": "jagt",
    "finds": "findet",
    "hears": "hört",
    "loves": "liebt",
}
_ADJECTIVES = {"big": "groß", "small": "klein", "old": "alt", "young": "jung"}

_Pair = tuple[str, str]
_Phrase = tuple[str | None, str]  # An optional adjective and a noun, in English.


def demo_pairs(seed: int = 0) -> tuple[list[_Pair], list[_Pair]]:
    """Return 4,000 training and 200 test pairs of (English, German), all different.

    The test pairs begin with "the dog bites the man" and "the man bites the dog".

    Args:
        seed: Chooses the other sentences and their order.
    """
    generator = random.Random(seed)
    dog, man = (None, "dog"), (None, "man")
    sentences = dict([_sentence(dog, "bites", man), _sentence(man, "bites", dog)])
    adjectives = [*_ADJECTIVES, *[None] * len(_ADJECTIVES)]
    while len(sentences) < _TRAIN_SIZE + _TEST_SIZE:
        nouns = generator.sample(list(_NOUNS), 2)
        subject, object_ = ((generator.choice(adjectives), noun) for noun in nouns)
        english, german = _sentence(subject, generator.choice(list(_VERBS)), object_)
        sentences[english] = german
    first, second, *rest = sentences.items()
    generator.shuffle(rest)
    return rest[:_TRAIN_SIZE], [first, second, *rest[_TRAIN_SIZE:]]


def _sentence(subject: _Phrase, verb: str, object_: _Phrase) -> _Pair:
    who, wer = _noun_phrase(*subject, accusative=False)
    whom, wen = _noun_phrase(*object_, accusative=True)
    return f"{who} {verb} {whom}", f"{wer} {_VERBS[verb]} {wen}"


def _noun_phrase(adjective: str | None, noun: str, accusative: bool) -> _Pair:
    article, german = _NOUNS[noun].split()
    article, ending = ("den", "en") if accusative and article == "der" else (article, "e")
    if adjective is None:
        return f"the {noun}", f"{article} {german}"
    return f"the {adjective} {noun}", f"{article} {_ADJECTIVES[adjective]}{ending} {german}"
