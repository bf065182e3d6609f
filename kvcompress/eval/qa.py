"""The question-answering task: how a passage and its questions are put to a model, and its replies read."""

from collections.abc import Sequence
from typing import NamedTuple

from kvcompress.connectors.transformers.forward import Tokenizer
from kvcompress.connectors.transformers.prompts import chat_turn, encode, encode_prompt
from kvcompress.eval.data import Passage

_INSTRUCTION = "Answer with a short phrase copied from the text."
_NO_ANSWER = "unanswerable"


class Tokenised(NamedTuple):
    """The context's tokens do not depend on any question, so one cache serves them all."""

    context: list[int]
    prompts: list[list[int]]
    gold: list[list[int]]


class QuestionAnswering:
    def __init__(self, tokenizer: Tokenizer, passages: Sequence[Passage]) -> None:
        self._tokenizer = tokenizer
        self._may_abstain = any(not question.answers for passage in passages for question in passage.questions)
        instruction = _INSTRUCTION + (f' If the text does not say, answer "{_NO_ANSWER}".' if self._may_abstain else "")
        turn = chat_turn(tokenizer, instruction)
        self._before, self._after = turn or (f"{instruction}\n\nText: ", "\nAnswer:")
        self._gap = "" if turn else " "

    def tokenise(self, passage: Passage) -> Tokenised:
        tokenizer, questions = self._tokenizer, passage.questions
        return Tokenised(
            encode_prompt(tokenizer, self._before + passage.context),
            [encode(tokenizer, f"\n\nQuestion: {question.text}{self._after}") for question in questions],
            [encode(tokenizer, self._gap + (question.answers or (_NO_ANSWER,))[0]) for question in questions],
        )

    def read_answer(self, ids: list[int]) -> str:
        """The reply's first line; empty if the model says that there is no answer."""
        reply: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        answer = reply.strip().partition("\n")[0].strip()
        return "" if self._may_abstain and answer.lower().strip('".') == _NO_ANSWER else answer
