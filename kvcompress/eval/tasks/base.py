"""What a task is."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from kvcompress.eval.data import Question


class Case(NamedTuple):
    """The context's tokens do not depend on any question, so one cache serves them all."""

    context: list[int]
    questions: tuple[Question, ...]
    prompts: list[list[int]]
    gold: list[list[int]]
    cut: bool = False
    cell: tuple[int, float] | None = None  # a needle's length and depth


class Task(ABC):
    name: ClassVar[str]
    # The longest reply, or 0 if only the gold answers' probabilities are measured.
    max_new_tokens: int

    @property
    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """For the report."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def case(self, number: int, positions: int | None) -> Case | int:
        """The case, if it can be made to fit so many positions. Otherwise the number of questions that are skipped."""

    @property
    def reading(self) -> object:
        """Whatever `read_answer` depends on."""
        return None

    def read_answer(self, ids: list[int]) -> str:
        return ""
