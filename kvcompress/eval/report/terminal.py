"""The report as terminal tables."""

from rich.console import RenderableType
from rich.table import Table

from kvcompress.core.display import table_of
from kvcompress.eval.report.wording import asked_questions, cost_rows, notes, quality_rows
from kvcompress.eval.results import Evaluation


def summary(result: Evaluation) -> list[RenderableType]:
    return [table_of(quality_rows(result), 1), "", table_of(cost_rows(result), 2), "", *notes(result)]


def answers_table(result: Evaluation) -> Table:
    rows = [[asked.question.text, *asked.texts] for asked in asked_questions(result)]
    shown = table_of([["question", *(entry.codec for entry in result.entries)], *rows])
    shown.show_lines = True
    return shown
