"""Extractive question answering: how a passage and its questions are put to a model, and its replies read."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kvcompress.connectors.transformers.forward import Tokenizer
from kvcompress.connectors.transformers.prompts import chat_turn, encode, encode_prompt
from kvcompress.core.errors import UsageError
from kvcompress.eval.data import Passage, Question
from kvcompress.eval.tasks.base import Case, Task

MAX_NEW_TOKENS = 32

_INSTRUCTION = "Answer with a short phrase copied from the text."
_NO_ANSWER = "unanswerable"
_FEWEST_CONTEXT_TOKENS = 16


@dataclass(frozen=True)
class Prompt:
    """`template` is the user's message, with `{context}` and then `{question}`; `instruction` is the system's."""

    instruction: str | None = None
    template: str | None = None
    chat: bool = True

    def __post_init__(self) -> None:
        before, _, rest = (self.template or "{context}{question}").partition("{context}")
        if "{question}" in before or rest.count("{question}") != 1 or "{context}" in rest:
            raise UsageError(
                "a prompt needs {context} once and then {question} once, so that one cache serves all questions"
            )


class QuestionAnswering(Task):
    """A context that is too long loses its middle, or with `skip_long` is left out. `max_length` lowers the limit."""

    name = "qa"

    def __init__(
        self,
        tokenizer: Tokenizer,
        passages: Sequence[Passage],
        *,
        prompt: Prompt | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        skip_long: bool = False,
        max_length: int | None = None,
    ) -> None:
        if not passages or not all(passage.questions for passage in passages) or max_new_tokens < 1:
            raise UsageError("an evaluation needs at least one question for each passage, and one new token")
        self._tokenizer, self._passages, self.max_new_tokens = tokenizer, passages, max_new_tokens
        self._skip_long, self._max_length = skip_long, max_length
        self._may_abstain = any(not question.answers for passage in passages for question in passage.questions)
        self._is_summary = not passages[0].questions[0].text  # which may well have several lines

        prompt = prompt or Prompt()
        usual = _INSTRUCTION + (f' If the text does not say, answer "{_NO_ANSWER}".' if self._may_abstain else "")
        usual = "Summarise the text." if self._is_summary else usual
        instruction = (None if prompt.template else usual) if prompt.instruction is None else prompt.instruction
        turn = chat_turn(tokenizer, instruction or None) if prompt.chat else None
        plain = "Text: {context}\n\nQuestion: {question}\nAnswer:"
        template = prompt.template or ("{context}\n\nQuestion: {question}" if turn else plain)
        self._prompt = Prompt(instruction, template, turn is not None)

        before, _, rest = template.partition("{context}")
        self._between, _, after = rest.partition("{question}")
        self._before = (turn.before if turn else f"{instruction}\n\n" if instruction else "") + before
        self._after = after + (turn.after if turn else "")
        self._gap = "" if turn or self._after[-1:].isspace() else " "

    @property
    def settings(self) -> dict[str, Any]:
        too_long = "skip" if self._skip_long else "cut"
        limits = {"max_new_tokens": self.max_new_tokens, "too_long": too_long, "max_length": self._max_length}
        return asdict(self._prompt) | limits

    def __len__(self) -> int:
        return len(self._passages)

    def case(self, number: int, positions: int | None) -> Case | int:
        text, questions = self._passages[number]
        context = encode_prompt(self._tokenizer, self._before + text)
        prompts = [encode(self._tokenizer, self._cue(question)) for question in questions]
        gold = [encode(self._tokenizer, self._gap + (question.answers or (_NO_ANSWER,))[0]) for question in questions]

        limit = min(filter(None, (positions, self._max_length)), default=None)
        after = max(
            len(prompt) + max(len(answer), self.max_new_tokens) for prompt, answer in zip(prompts, gold, strict=True)
        )
        if limit is None or len(context) + after <= limit:
            return Case(context, questions, prompts, gold)
        opening = len(encode_prompt(self._tokenizer, self._before))
        if self._skip_long or (room := limit - after - opening) < _FEWEST_CONTEXT_TOKENS:
            return len(questions)
        return Case(context[: opening + room // 2] + context[room // 2 - room :], questions, prompts, gold, cut=True)

    @property
    def reading(self) -> object:
        return self._may_abstain, self._is_summary

    def read_answer(self, ids: list[int]) -> str:
        """The reply's first line; empty if the model says that there is no answer."""
        reply: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        answer = reply.strip() if self._is_summary else reply.strip().partition("\n")[0].strip()
        return "" if self._may_abstain and answer.lower().strip('".') == _NO_ANSWER else answer

    def _cue(self, question: Question) -> str:
        between = self._between if question.text else self._between.removesuffix("\n\nQuestion: ")
        return between + question.text + self._after or "\n"
