"""Scores of a reply against its gold answers, from 0 to 1. With no gold answers, only an empty reply is right."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence

Metric = Callable[[str, Sequence[str]], float]

# Chinese and Japanese have no spaces, so each ideograph or kana is a word. Their punctuation goes, like ASCII's.
_CHARACTER_WORDS = re.compile(
    "([\u3040-\u30fa\u30fc-\u30ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U0003134f])"
)
_WIDE_PUNCTUATION = re.compile("[\u3001-\u3003\u3008-\u301f\u30fb\uff01-\uff0f\uff1a-\uff20\uff3b-\uff40\uff5b-\uff65]")
_QUOTES_AND_DASHES = re.compile("[\u00b7\u2010-\u2027]")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLE = re.compile(r"\b(?:an?|the)\b")


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    """As SQuAD defines it."""
    return float(_words(prediction) in _gold(answers, _words))


def f1(prediction: str, answers: Sequence[str]) -> float:
    """As SQuAD defines it, against the closest answer."""
    predicted = _words(prediction)
    return max(
        _f_measure((Counter(predicted) & Counter(gold)).total(), predicted, gold) for gold in _gold(answers, _words)
    )


def rouge_l(prediction: str, answers: Sequence[str]) -> float:
    """The F-measure of the longest common subsequence of words, with no stemming."""
    predicted = _rouge_words(prediction)
    return max(_f_measure(_common_length(predicted, gold), predicted, gold) for gold in _gold(answers, _rouge_words))


def retrieved(prediction: str, answers: Sequence[str]) -> float:
    """Whether the reply has a code whole, and not as part of a longer number."""
    return float(any(code in re.findall(r"\d+", prediction) for code in answers))


def _f_measure(shared: int, predicted: list[str], gold: list[str]) -> float:
    return 2 * shared / (len(predicted) + len(gold)) if predicted or gold else 1.0


def _common_length(first: list[str], second: list[str]) -> int:
    row = [0] * (len(second) + 1)
    for word in first:
        above = row[:]
        for place, other in enumerate(second):
            row[place + 1] = above[place] + 1 if word == other else max(row[place], above[place + 1])
    return row[-1]


def _gold(answers: Sequence[str], split: Callable[[str], list[str]]) -> list[list[str]]:
    return [words for words in map(split, answers) if words] or [[]]


def _words(text: str) -> list[str]:
    if _CHARACTER_WORDS.search(text):
        text = _QUOTES_AND_DASHES.sub(" ", text)
    text = _CHARACTER_WORDS.sub(r" \1 ", _WIDE_PUNCTUATION.sub(" ", text))
    return _ARTICLE.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()


def _rouge_words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", _CHARACTER_WORDS.sub(r" \1 ", text.lower()))
