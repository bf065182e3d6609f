"""What an evaluation finds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import exp
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from kvcompress.eval.bootstrap import interval
from kvcompress.eval.contenders import Cost
from kvcompress.eval.data import Question
from kvcompress.eval.metrics import Metric


class Answer(Struct, frozen=True, array_like=True):
    """`kl` and `loss` are summed over the gold answer's tokens, in nats."""

    text: str
    kl: float
    loss: float


class Outcome(Struct, frozen=True):
    """One context's. `costs` and `answers` have an item for each codec, the uncompressed run first."""

    key: str
    tokens: int
    raw_bytes: int
    prefill_seconds: float
    cut: bool
    cell: tuple[int, float] | None
    questions: tuple[Question, ...]
    gold_tokens: list[int]
    costs: list[Cost]
    answers: list[list[Answer]]


class Entry(NamedTuple):
    """A codec as the user spelled it, and as it ran."""

    codec: str
    settings: str
    estimated: bool = False
    profile: str | None = None
    profile_bytes: int | None = None


class Difference(Struct, frozen=True):
    """From the uncompressed run. The interval's ends are None if there are too few contexts to tell."""

    value: float
    low: float | None = None
    high: float | None = None


class CodecSummary(Struct, frozen=True):
    """`scores` and `same_answers` run from 0 to 100. `kl` is in nats per token of the gold answer."""

    codec: str
    ratio: float
    f1: float | None
    exact_match: float | None
    kl: float
    perplexity: float  # of the gold answers
    same_answers: float | None
    scores: dict[str, float]  # by metric
    differences: dict[str, Difference]  # of each score, and of kl, perplexity and same_answers
    estimated: bool  # the size is the codec's own claim
    raw_bytes: int
    stored_bytes: int
    encode_seconds: float
    transfer_seconds: float
    decode_seconds: float
    settings: str
    profile: str | None
    profile_bytes: int | None


@dataclass(frozen=True)
class Evaluation:
    """`settings` has all that the results depend on. The uncompressed run comes first."""

    settings: dict[str, Any]
    entries: list[Entry]
    outcomes: list[Outcome]
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    skipped_contexts: int = 0
    skipped_questions: int = 0

    @property
    def questions(self) -> int:
        return sum(len(outcome.questions) for outcome in self.outcomes)

    @property
    def counts(self) -> dict[str, Any]:
        return {
            "questions": self.questions,
            "contexts": len(self.outcomes),
            "context_tokens": sum(outcome.tokens for outcome in self.outcomes),
            "cut_contexts": sum(outcome.cut for outcome in self.outcomes),
            "skipped_contexts": self.skipped_contexts,
            "skipped_questions": self.skipped_questions,
            "prefill_seconds": sum(outcome.prefill_seconds for outcome in self.outcomes),
        }

    def scores_of(self, answer: Answer, question: Question) -> dict[str, float]:
        return {name: 100 * float(metric(answer.text, question.answers)) for name, metric in self.metrics.items()}

    @cached_property
    def summaries(self) -> list[CodecSummary]:
        totals = [self._totals(number) for number in range(len(self.entries))]
        return [self._summary(number, ours, totals[0]) for number, ours in enumerate(totals)]

    def _totals(self, number: int) -> dict[str, NDArray[np.float64]]:
        """Each figure's sum over each context's questions."""
        rows = []
        for outcome in self.outcomes:
            figures = [
                self.scores_of(ours, question)
                | {"kl": ours.kl, "loss": ours.loss, "same_answers": 100.0 * (ours.text == theirs.text)}
                for question, ours, theirs in zip(
                    outcome.questions, outcome.answers[number], outcome.answers[0], strict=True
                )
            ]
            rows.append({name: sum(found[name] for found in figures) for name in figures[0]})
        return {name: np.array([row[name] for row in rows]) for name in rows[0]}

    def _summary(
        self, number: int, ours: dict[str, NDArray[np.float64]], theirs: dict[str, NDArray[np.float64]]
    ) -> CodecSummary:
        questions = np.array([len(outcome.questions) for outcome in self.outcomes])
        tokens = np.array([sum(outcome.gold_tokens) for outcome in self.outcomes])
        means, differences = {}, {}
        for name in (name for name in ours if self.metrics or name != "same_answers"):
            counts, change = tokens if name in ("kl", "loss") else questions, ours[name] - theirs[name]
            means[name] = float(ours[name].sum() / max(counts.sum(), 1))
            differences[name] = Difference(
                float(change.sum() / max(counts.sum(), 1)), *(interval(change, counts) or ())
            )
        loss, perplexity = differences.pop("loss"), _exp(means["loss"])
        base = _exp(means["loss"] - loss.value)
        ends = (base * (_exp(end) - 1) for end in (loss.low, loss.high) if end is not None)
        differences["perplexity"] = Difference(perplexity - base, *ends)

        costs, raw = [outcome.costs[number] for outcome in self.outcomes], sum(o.raw_bytes for o in self.outcomes)
        spent: dict[str, Any] = {name: sum(getattr(cost, name) for cost in costs) for name in Cost.__struct_fields__}
        return CodecSummary(
            ratio=raw / spent["stored_bytes"],
            f1=means.get("f1"),
            exact_match=means.get("exact_match"),
            kl=means["kl"],
            perplexity=perplexity,
            same_answers=means.get("same_answers"),
            scores={name: means[name] for name in self.metrics},
            differences=differences,
            raw_bytes=raw,
            **spent,
            **self.entries[number]._asdict(),
        )


def _exp(power: float) -> float:
    return exp(min(power, 700))
