"""Questions about passages, from files as people have them. docs/evaluation.md lists the forms."""

from kvcompress.eval.data.questions import Passage, Question, read_questions
from kvcompress.eval.data.records import read_plain_text

__all__ = ["Passage", "Question", "read_plain_text", "read_questions"]
