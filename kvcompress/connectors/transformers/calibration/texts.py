"""The text that calibration reads: pieces of the user's, made up to the full number with the model's own."""

import random
from collections.abc import Iterator, Sequence
from itertools import zip_longest

import torch

from kvcompress.connectors.transformers.batch import continue_prompts
from kvcompress.connectors.transformers.calibration.openings import OPENINGS
from kvcompress.connectors.transformers.forward import Model, Tokenizer, new_cache
from kvcompress.connectors.transformers.prompts import encode, encode_prompt, end_ids
from kvcompress.core.errors import InputError

_CHARACTERS_PER_TOKEN = 8  # generous, so that an excerpt gives at least one piece
_BATCH = 16
_TOP_K = 200  # keeps a small model's text from drifting into noise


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


def sample_texts(model: Model, tokenizer: Tokenizer, count: int, tokens: int, seed: int) -> Iterator[list[int]]:
    """Texts of `tokens` tokens that the model writes itself, a batch at a time."""
    generator = torch.Generator().manual_seed(seed)
    start = encode_prompt(tokenizer, "")
    special = sorted({*tokenizer.all_special_ids, *end_ids(model, tokenizer)})

    def choose(logits: torch.Tensor) -> torch.Tensor:
        logits[:, [token for token in special if token < logits.shape[1]]] = -torch.inf
        if logits.isnan().any():
            raise InputError("the model gave NaN while writing its calibration text; try --dtype float32")
        best, candidates = logits.topk(min(_TOP_K, logits.shape[1]))
        return candidates.cpu().gather(1, torch.multinomial(best.softmax(-1).cpu(), 1, generator=generator))[:, 0]

    batches = -(-count // _BATCH)
    for batch in range(batches):
        numbers = range(batch * count // batches, (batch + 1) * count // batches)
        openings = [encode(tokenizer, OPENINGS[number % len(OPENINGS)])[: tokens // 2] for number in numbers]
        prompts, lengths = [start + opening for opening in openings], [tokens - len(opening) for opening in openings]
        written = continue_prompts(model, new_cache(model), prompts, lengths, choose)
        yield from (opening + rest for opening, rest in zip(openings, written, strict=True))
