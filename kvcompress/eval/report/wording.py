"""The report's table and sentences as plain text, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from kvcompress.core.display import counted, readable_size
from kvcompress.eval.bootstrap import FEWEST_CONTEXTS, LEVEL
from kvcompress.eval.data import Question
from kvcompress.eval.results import CodecSummary, Difference, Evaluation

_TITLES = {"f1": "F1", "exact_match": "EM", "rouge_l": "ROUGE-L", "kl": "KL"}


class Asked(NamedTuple):
    question: Question
    texts: list[str]  # by codec


def title_of(figure: str) -> str:
    return _TITLES.get(figure, figure)


def main_figure(result: Evaluation) -> str:
    return next(iter(result.metrics), "perplexity")


def quality_rows(result: Evaluation) -> list[list[str]]:
    """The first row has the headings."""
    main, others = main_figure(result), list(result.metrics)[1:]
    rows = [
        ["codec", "ratio", title_of(main), "change", *map(title_of, others), "KL", *["same"] * bool(result.metrics)]
    ]
    for number, row in enumerate(result.summaries):
        digits = 1 if result.metrics else 3
        cells = [row.codec, ratio_of(row), f"{row.scores.get(main, row.perplexity):.{digits}f}"]
        cells.append(_with_interval(row.differences[main], f"+.{digits}f") if number else "")
        cells += [f"{row.scores[name]:.1f}" for name in others]
        cells.append(_with_interval(row.differences["kl"], ".4f") if number else "")
        rows.append(cells + ([] if row.same_answers is None else [f"{row.same_answers:.0f}%"]))
    return rows


def cost_rows(result: Evaluation) -> list[list[str]]:
    rows = [["codec", "ran as", "stored", "encode", "transfer", "decode"]]
    for row in result.summaries:
        times = [f"{seconds:.3f} s" for seconds in (row.encode_seconds, row.transfer_seconds, row.decode_seconds)]
        size = "~" * row.estimated + readable_size(row.stored_bytes)
        rows.append([row.codec, row.settings, size, *([times[0], "", ""] if row.estimated else times)])
    return rows


def ratio_of(row: CodecSummary) -> str:
    return f"{'~' * row.estimated}{row.ratio:.2f}"


def notes(result: Evaluation) -> Iterator[str]:
    """What the figures must be quoted with, and what they cannot tell."""
    settings, counts = result.settings, result.counts
    asked = f"{counted(counts['questions'], 'question')} on " if result.metrics else ""
    yield (
        f"{settings['model']}, {settings['task']}: {asked}{counted(counts['contexts'], 'context')} of "
        f"{counts['context_tokens'] / counts['contexts']:.0f} tokens on average."
    )
    if counts["cut_contexts"] or counts["skipped_contexts"]:
        yield (
            f"Too long: {counts['cut_contexts']} contexts were cut, and {counts['skipped_contexts']} were skipped, "
            f"with {counts['skipped_questions']} questions."
        )
    yield (
        f"Ratios are against the {settings['cache_dtype']} cache. Prefill took {counts['prefill_seconds']:.1f} s in "
        f"{settings['dtype']}, by {settings['prefill_engine']}; {settings['engine']} decoded. Transfer is the time to "
        f"read from {settings['transfer_via']}. Kernel: {settings['kernel']}."
    )
    profiles = {entry.profile: entry.profile_bytes for entry in result.entries if entry.profile_bytes}
    yield from (f"Profile {name} takes {readable_size(size)} once, not counted." for name, size in profiles.items())
    if any(entry.estimated for entry in result.entries):
        yield "A size with ~ is estimated: it is the function's own count of bits, and no bytes were written."
    yield from _doubts(result)


def asked_questions(result: Evaluation) -> Iterator[Asked]:
    for outcome in result.outcomes:
        for question, *answers in zip(outcome.questions, *outcome.answers, strict=True):
            yield Asked(question, [answer.text for answer in answers])


def _doubts(result: Evaluation) -> Iterator[str]:
    if len(result.outcomes) < FEWEST_CONTEXTS:
        yield f"There are too few questions to tell a change from chance: intervals need {FEWEST_CONTEXTS} contexts."
        return
    yield f"Brackets are {LEVEL:.0%} intervals from a paired bootstrap over contexts."
    main = main_figure(result)
    changes = {row.codec: row.differences[main] for row in result.summaries[1:] if row.kl}
    if unclear := [name for name, change in changes.items() if (change.low or 0) <= 0 <= (change.high or 0)]:
        yield f"There are too few questions to tell whether {title_of(main)} changes with {', '.join(unclear)}."


def _with_interval(difference: Difference, form: str) -> str:
    ends = "" if difference.low is None else f" [{difference.low:{form}}, {difference.high:{form}}]"
    return f"{difference.value:{form}}{ends}"
