"""The report's files, which appear together or not at all."""

import csv
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec

from kvcompress.core.display import printable
from kvcompress.core.files import PathLike, whole_outputs
from kvcompress.eval.report.page import page
from kvcompress.eval.report.plots import draw
from kvcompress.eval.report.wording import asked_questions
from kvcompress.eval.results import Evaluation
from kvcompress.eval.verdict import Verdict

_PLOTS = [f"{name}.{kind}" for name in ("quality", "needle") for kind in ("png", "svg")]
REPORT_NAMES = ("results.json", "answers.jsonl", "questions.csv", "report.html", *_PLOTS)


def write_report(
    result: Evaluation, folder: PathLike, *, verdict: Verdict | None = None, extra: Mapping[str, Any] | None = None
) -> None:
    """`extra` goes into results.json too."""
    results = {"codecs": result.summaries, **result.counts, **(extra or {}), **result.settings}
    results |= {"verdict": verdict._asdict()} if verdict else {}
    files = draw(result)
    files["report.html"] = page(result, files, verdict).encode()
    files["results.json"] = msgspec.json.format(msgspec.json.encode(results, enc_hook=str)) + b"\n"
    files["answers.jsonl"] = msgspec.json.Encoder().encode_lines(list(_answers(result)))
    files["questions.csv"] = _csv(_rows(result))
    with whole_outputs() as outputs:
        for name, contents in files.items():
            outputs.stage(Path(folder, name)).write_bytes(contents)
    for name in set(_PLOTS) - files.keys():  # an earlier task's would pass for this one's
        Path(folder, name).unlink(missing_ok=True)


def _answers(result: Evaluation) -> Iterator[dict[str, Any]]:
    for question, texts in asked_questions(result):
        answers = {entry.codec: text for entry, text in zip(result.entries, texts, strict=True)}
        yield {"id": question.id, "question": question.text, "gold": question.answers, "answers": answers}


def _rows(result: Evaluation) -> Iterator[dict[str, Any]]:
    """One for each question and codec."""
    for context, outcome in enumerate(result.outcomes, 1):
        for number, (question, tokens) in enumerate(zip(outcome.questions, outcome.gold_tokens, strict=True)):
            for entry, answers, cost in zip(result.entries, outcome.answers, outcome.costs, strict=True):
                answer = answers[number]
                yield {
                    "id": question.id,
                    "context": context,
                    "context_tokens": outcome.tokens,
                    "codec": entry.codec,
                    "ratio": outcome.raw_bytes / cost.stored_bytes,
                    "question": question.text,
                    "gold": " | ".join(question.answers),
                    "answer": answer.text,
                    "same": int(answer.text == outcome.answers[0][number].text),
                    **{f"score_{name}": score for name, score in result.scores_of(answer, question).items()},
                    "gold_tokens": tokens,
                    "kl": answer.kl / max(tokens, 1),
                    "loss": answer.loss / max(tokens, 1),
                }


def _csv(rows: Iterator[dict[str, Any]]) -> bytes:
    buffer = io.StringIO()
    writer = csv.writer(buffer, quoting=csv.QUOTE_NONNUMERIC)  # quoted, so that no locale splits text at a semicolon
    for number, row in enumerate(rows):
        writer.writerows(
            [list(row)] * (number == 0) + [[_as_text(cell) if isinstance(cell, str) else cell for cell in row.values()]]
        )
    return buffer.getvalue().encode("utf-8-sig")  # without the mark, Excel misreads UTF-8


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that begins like a formula, unless an apostrophe comes first."""
    return "'" * cell.lstrip().startswith(tuple("=+-@＝＋－＠")) + printable(cell)
