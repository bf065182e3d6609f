"""What a task is."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from kvcompress.connectors.transformers.forward import Tokenizer
from kvcompress.core.errors import UsageError
from kvcompress.eval.data import Question

# As Qwen and DeepSeek, Magistral, and gpt-oss mark them.
_THINKING_BEGINS = re.compile(r"\s*(<think>|\[THINK\]|<\|channel\|>analysis)")
_THINKING_ENDS = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>")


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

    def new_tokens_for(self, case: Case) -> int:
        """The longest reply to this case's questions."""
        return self.max_new_tokens

    def document_starts(self, case: Case) -> list[int]:
        """The position of each passage in the case's context."""
        raise UsageError("documents are joined for questions about passages, which only `--task qa` has")

    @property
    def reading(self) -> object:
        """Whatever `read_answer` depends on."""
        return None

    def read_answer(self, ids: list[int]) -> str:
        """The part of a reply that is scored."""
        return ""

    def read_reply(self, ids: list[int]) -> str:
        """All of a reply, with any thinking."""
        return self.read_answer(ids)


def final_answer(tokenizer: Tokenizer, ids: list[int], is_thinking: bool = False) -> str:
    """What follows a reply's thinking, which is nothing if that never ends. `is_thinking` if the prompt began it."""
    marked: str = tokenizer.decode(ids)  # the marks may be special tokens
    *thinking, answer = _THINKING_ENDS.split(marked)
    if not thinking:
        return "" if is_thinking or _THINKING_BEGINS.match(marked) else tokenizer.decode(ids, skip_special_tokens=True)
    for token in tokenizer.all_special_tokens:
        answer = answer.replace(token, "")
    return answer.lstrip("\n")
