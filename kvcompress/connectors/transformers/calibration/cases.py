"""A calibration text as a context, and the probes that are read after it."""

import random
from typing import NamedTuple, Self

from kvcompress.connectors.transformers.calibration.texts import Text
from kvcompress.connectors.transformers.forward import Tokenizer
from kvcompress.connectors.transformers.prompts import between_turns, chat_turn, encode, encode_prompt

CONTINUATION, QUOTES, QUESTIONS = "continuation", "quotes", "questions"

_QUOTES = 4
_INSTRUCTIONS = (None, "Answer briefly, from the text.", "Use only the document below.", "Reply with a few words.")
_LABELS = ("", "Passage: ", "Document:\n", "Source: ", "## Material\n")


class Probe(NamedTuple):
    ids: list[int]
    scored: list[bool]  # for each id, whether the prediction that follows it counts

    @classmethod
    def of(cls, cue: list[int], rest: list[int]) -> Self:
        """The predictions of `rest` count."""
        return cls([*cue, *rest], [False] * (len(cue) - 1) + [True] * len(rest) + [False])

    def after(self, ids: list[int]) -> "Probe":
        return Probe(ids + self.ids, [False] * len(ids) + self.scored)


class Case(NamedTuple):
    context: list[int]
    probes: dict[str, list[Probe]]  # by kind; each goes on from the context by itself
    between_questions: list[int]
    uncached: int = 0  # how many of each probe's ids are the context's

    def resumed_from(self, tokens: int) -> "Case":
        """For a cache that holds only so many of the context's tokens."""
        rest = self.context[tokens:]
        probes = {kind: [probe.after(rest) for probe in found] for kind, found in self.probes.items()}
        return self._replace(probes=probes, uncached=len(rest))

    def as_one(self, kind: str) -> Probe:
        """A kind's probes as turns of one conversation, which a backward pass needs one copy of the cache for."""
        first, *others = self.probes[kind]
        turns = (Probe(ids[self.uncached :], scored[self.uncached :]) for ids, scored in others)
        return _joined([first, *(turn.after(self.between_questions) for turn in turns)])


def _joined(probes: list[Probe]) -> Probe:
    return Probe(
        [token for probe in probes for token in probe.ids], [flag for probe in probes for flag in probe.scored]
    )


def make_case(tokenizer: Tokenizer, text: Text, as_chat: bool, rng: random.Random, room: int | None = None) -> Case:
    """The probes go on with the text, quote it and ask about it, so that recall counts as well as gist.

    `room` is the model's number of positions.
    """
    instruction = rng.choice(_INSTRUCTIONS)
    turn = chat_turn(tokenizer, instruction) if as_chat else None
    # With no template, a prompt's own instruction and heading are what the model leans on.
    opening = turn.before if turn else f"{instruction}\n\n{rng.choice(_LABELS)}" if instruction else ""
    cut = len(text.ids) - max(len(text.ids) // 18, 3)
    body, length = text.ids[:cut], max(cut // 44, 3)
    context = encode_prompt(tokenizer, opening) + body

    gap, starts = encode(tokenizer, "\n\n"), rng.sample(range(cut - length), _QUOTES)
    # A quotation's first tokens only say which passage it is.
    quotes = [
        Probe.of(gap + body[at : at + length // 5 + 1], body[at + length // 5 + 1 : at + length]) for at in starts
    ]
    probes = {
        CONTINUATION: [Probe.of(text.ids[cut : cut + 1], text.ids[cut + 1 :])],
        QUOTES: [_joined(quotes)],
    }

    between = encode(tokenizer, between_turns(tokenizer)) if turn else []
    shown, used = tokenizer.decode(body), len(context)
    for question, answer in text.questions:
        cue = encode(tokenizer, f"\n\nQuestion: {question}" + (turn.after if turn else "\nAnswer:"))
        probe = Probe.of(cue, encode(tokenizer, answer if turn else f" {answer}"))
        if answer in shown and (used := used + len(between) + len(probe.ids)) <= (room or used):
            probes.setdefault(QUESTIONS, []).append(probe)
    return Case(context, probes, between)
