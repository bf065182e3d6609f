"""Records as questions, gathered by the passage that they ask about."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from kvcompress.core.errors import InputError, prefixed
from kvcompress.core.files import PathLike
from kvcompress.eval.data.columns import Columns, plain_name
from kvcompress.eval.data.records import Record, read_records

# How NumPy prints an array, which is what `datasets` puts in a CSV cell.
_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s*(?:shape|dtype)=[^=]*?)*\)(?=,\s*'\w+':|\}$|$)", re.DOTALL)


class Question(NamedTuple):
    id: str
    text: str
    answers: tuple[str, ...]  # none if the passage does not answer it


class Passage(NamedTuple):
    context: str
    questions: tuple[Question, ...]


def read_questions(
    path: PathLike, *, columns: Mapping[str, str] | None = None, limit: int | None = None
) -> list[Passage]:
    """The file's first `limit` questions. `columns` maps `context`, `question`, `answers` or `id` to its own names.

    A question with no id is named by its number in the file.
    """
    chosen, by_context = Columns(columns), dict[str, list[Question]]()
    parts_by_names: dict[tuple[str, ...], dict[str, str]] = {}
    for number, record in enumerate(islice(read_records(path, chosen), limit), 1):
        with prefixed(f"{path}, {record.place}: "):
            if (names := tuple(record.fields)) not in parts_by_names:
                parts_by_names[names] = chosen.among(names)
            context, question = _question_in(record, parts_by_names[names], number)
        by_context.setdefault(context, []).append(question)
    if not by_context:
        raise InputError(f"{path} has no questions")
    return [Passage(context, tuple(questions)) for context, questions in by_context.items()]


def _question_in(record: Record, parts: dict[str, str], number: int) -> tuple[str, Question]:
    values = {part: record.fields[name] for part, name in parts.items()}
    context, text = _text(values["context"], "context"), _text(values["question"], "question")
    # In LongBench's summaries the instruction is the only question.
    if not context or not (text or (parts["question"] == "input" and "dataset" in record.fields)):
        raise InputError(f"its {'question' if context else 'context'} is empty")
    given = _spelled_out(values["answers"]) if record.from_cells else values["answers"]
    answers = () if str(values.get("impossible")).strip().lower() in ("true", "1", "yes") else _answers(given)
    return context, Question(_text(values.get("id"), "id") or str(number), text, tuple(filter(None, answers)))


def _text(value: Any, what: str) -> str:
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value) and what == "context":
        value = "\n\n".join(value)
    if isinstance(value, dict | list | bytes):
        raise InputError(f"its {what} is a {type(value).__name__}, not text")
    text = "" if value is None or value != value else str(value).replace("\r\n", "\n").strip()  # pandas gives NaN
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"its {what} has half of a surrogate pair")
    return text


def _answers(value: Any) -> list[str]:
    if isinstance(value, list):
        return [answer for item in value for answer in _answers(item)]
    if isinstance(value, dict):
        if not (texts := [item for name, item in value.items() if plain_name(name) == "text"]):
            raise InputError(f"its answers have no text, only {', '.join(map(repr, value))}")
        return _answers(texts)
    return [_text(value, "answer")]


def _spelled_out(cell: str) -> Any:
    """A cell may hold several answers as JSON or as Python prints them. `[1]` is just an answer."""
    cell = cell.strip()
    if not re.match(r"""\[\s*(['"{]|\]$)|\{\s*['"]""", cell):
        return cell
    if re.search(r"""['"]\s+['"]""", cell) and cell.startswith("[") and "," not in cell:  # NumPy leaves commas out
        cell = re.sub(r"""(['"])\s+(['"])""", r"\1, \2", cell)
    for parse in (json.loads, lambda text: ast.literal_eval(_ARRAY.sub(r"\1", text))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(cell)
    raise InputError("its answers look like a list, but are neither JSON nor Python's")
