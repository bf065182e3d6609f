"""The text that calibration reads: pieces of the user's, and a small model-written corpus that has questions too."""

import random
from collections.abc import Sequence
from importlib.resources import files
from itertools import zip_longest
from typing import NamedTuple

import msgspec

from kvcompress.connectors.transformers.forward import Tokenizer
from kvcompress.connectors.transformers.prompts import encode
from kvcompress.core.errors import InputError

_CHARACTERS_PER_TOKEN = 8  # generous, so that an excerpt gives at least one piece
# The rest stays the corpus's, so that questions, code and other languages are always met.
_MOST_FROM_USER = 2 / 3


class Text(NamedTuple):
    ids: list[int]
    questions: Sequence[tuple[str, str]] = ()  # with their answers


class _Entry(msgspec.Struct):
    text: str
    questions: list[tuple[str, str]]


class _CorpusFile(msgspec.Struct):
    texts: list[_Entry]


def choose_texts(
    tokenizer: Tokenizer, given: Sequence[str], count: int, tokens: int, rng: random.Random
) -> tuple[list[Text], int]:
    """Up to `count` texts of up to `tokens` tokens, those of a kind together; and how many are the user's."""
    corpus = read_corpus()
    wanted = max(int(count * _MOST_FROM_USER), count - len(corpus))
    texts = [Text(piece) for piece in pieces_of(tokenizer, given, wanted, tokens, rng)]
    ours = min(count - len(texts), len(corpus))
    for entry in (corpus[number * len(corpus) // ours] for number in range(ours)):
        texts.append(Text(encode(tokenizer, entry.text)[:tokens], entry.questions))
    return texts, len(texts) - ours


def read_corpus() -> list[_Entry]:
    paths = sorted(files(__package__).joinpath("corpus").iterdir(), key=str, reverse=True)
    return [entry for path in paths for entry in msgspec.toml.decode(path.read_bytes(), type=_CorpusFile).texts]


def pieces_of(
    tokenizer: Tokenizer, texts: Sequence[str], count: int, tokens: int, rng: random.Random
) -> list[list[int]]:
    """Up to `count` pieces that do not overlap, from each text in turn. Each has at least half of `tokens`."""
    by_text = []
    for text in texts:
        size = tokens * _CHARACTERS_PER_TOKEN
        if len(text) >= 2 * count * size:  # only what is needed of a long text is tokenised
            starts = rng.sample(range(0, len(text) - size + 1, size), count)
            pieces = [encode(tokenizer, text[start : start + size])[:tokens] for start in starts]
        else:
            ids = encode(tokenizer, text)
            pieces = [ids[start : start + tokens] for start in range(0, len(ids), tokens)]
            rng.shuffle(pieces)
        by_text.append([piece for piece in pieces if 2 * len(piece) >= tokens])
    chosen = [piece for turn in zip_longest(*by_text) for piece in turn if piece][:count]
    if texts and not chosen:
        raise InputError(f"the calibration text is too short: give one of at least {-(-tokens // 2)} tokens, or none")
    return chosen
