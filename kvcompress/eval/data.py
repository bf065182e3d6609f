"""Reads questions about passages from SQuAD-format files."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from kvcompress.core.errors import InputError
from kvcompress.core.files import PathLike, read_text


class Question(NamedTuple):
    id: str
    text: str
    answers: tuple[str, ...]  # none if the passage does not answer it


class Passage(NamedTuple):
    context: str
    questions: tuple[Question, ...]


class _Answer(msgspec.Struct):
    text: str


class _Question(msgspec.Struct):
    question: str
    answers: list[_Answer]
    id: str | int | None = None
    is_impossible: bool = False


class _Paragraph(msgspec.Struct):
    context: str
    qas: list[_Question]


class _Article(msgspec.Struct):
    paragraphs: list[_Paragraph]


class _Squad(msgspec.Struct):
    data: list[_Article]


def read_squad(path: PathLike) -> list[Passage]:
    """SQuAD 1.1 or 2.0. A question with no id is named by its number in the file."""
    try:
        squad = msgspec.json.decode(read_text(path), type=_Squad)
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not a SQuAD-format file: {error}") from None
    passages, number = [], 0
    for paragraph in (paragraph for article in squad.data for paragraph in article.paragraphs):
        questions = []
        for given in paragraph.qas:
            number += 1
            name = str(number if given.id is None else given.id)
            if not given.question.strip() or not paragraph.context.strip():
                raise InputError(f"{path}: question {name} or its context is empty")
            answers = () if given.is_impossible else tuple(a.text for a in given.answers if a.text.strip())
            questions.append(Question(name, given.question, answers))
        if questions:
            passages.append(Passage(paragraph.context, tuple(questions)))
    if not passages:
        raise InputError(f"{path} has no questions")
    return passages


def first_questions(passages: Iterable[Passage], limit: int) -> list[Passage]:
    kept = []
    for passage in passages:
        if limit <= 0:
            break
        kept.append(passage._replace(questions=passage.questions[:limit]))
        limit -= len(passage.questions)
    return kept
