"""Continues one cache in several ways at once, with no padding between the cache and what follows it."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import Cache

from kvcompress.connectors.transformers.forward import Model, forward


@torch.no_grad()
def continue_prompts(
    model: Model,
    past: Cache,
    prompts: Sequence[list[int]],
    lengths: Sequence[int],
    choose: Callable[[torch.Tensor], torch.Tensor],
    stop_ids: Collection[int] = (),
) -> list[list[int]]:
    """Up to `lengths[i]` new tokens for each prompt; `past` has a row for each, and is used up.

    `choose` maps `[rows, vocabulary]` logits to `[rows]` ids. Rows advance together, the longer prompts being fed
    their own tokens while the shorter ones already generate.
    """
    sequences, active = [list(prompt) for prompt in prompts], list(range(len(prompts)))
    done, position = 0, min(map(len, prompts))
    while active:
        logits = forward(model, torch.tensor([sequences[row][done:position] for row in active]), past)
        going_on = []
        for place, (row, token) in enumerate(zip(active, choose(logits[:, 0]).tolist(), strict=True)):
            if position == len(sequences[row]):
                if token in stop_ids:
                    continue
                sequences[row].append(token)
            if len(sequences[row]) < len(prompts[row]) + lengths[row]:
                going_on.append(place)
        if 0 < len(going_on) < len(active):
            past.reorder_cache(torch.tensor(going_on))  # type: ignore[arg-type]
        active = [active[place] for place in going_on]
        done, position = position, position + 1
    return [sequence[len(prompt) :] for sequence, prompt in zip(sequences, prompts, strict=True)]


@torch.no_grad()
def predict_answers(
    model: Model, past: Cache, prompts: Sequence[list[int]], answers: Sequence[list[int]]
) -> list[torch.Tensor]:
    """For each row of `past`, the `[answer tokens, vocabulary]` log-probabilities given the answer so far."""
    fed = [
        torch.tensor([*prompt, *answer][: -1 if answer else None])
        for prompt, answer in zip(prompts, answers, strict=True)
    ]
    ids = pad_sequence(fed, batch_first=True)  # on the right, where no real token sees it
    first = min(map(len, prompts)) - 1
    logits = forward(model, ids, past, last=ids.shape[1] - first)
    starts = (len(prompt) - 1 - first for prompt in prompts)
    return [row[at : at + len(answer)].log_softmax(-1) for row, at, answer in zip(logits, starts, answers, strict=True)]


def divergences(reference: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """KL in nats for each token, from `[tokens, vocabulary]` log-probabilities."""
    return torch.where(reference.isneginf(), 0, reference.exp() * (reference - other)).sum(-1)
