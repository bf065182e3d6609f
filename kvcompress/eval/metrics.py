"""F1 and exact match as SQuAD defines them, from 0 to 1."""

import re
import string
from collections import Counter
from collections.abc import Sequence

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(_words(prediction) in _gold(answers))


def f1(prediction: str, answers: Sequence[str]) -> float:
    """Against the closest answer. With no answers, only an empty prediction is right."""
    predicted = _words(prediction)

    def against(gold: list[str]) -> float:
        shared = (Counter(predicted) & Counter(gold)).total()
        return 2 * shared / (len(predicted) + len(gold)) if predicted or gold else 1.0

    return max(map(against, _gold(answers)))


def _gold(answers: Sequence[str]) -> list[list[str]]:
    return [words for words in map(_words, answers) if words] or [[]]


def _words(text: str) -> list[str]:
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
