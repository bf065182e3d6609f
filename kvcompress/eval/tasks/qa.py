"""Question answering: how a passage and its questions are put to a model, and its replies read."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from kvcompress.connectors.transformers.forward import Tokenizer
from kvcompress.connectors.transformers.prompts import encode, encode_prompt
from kvcompress.core.errors import UsageError
from kvcompress.core.progress import warn_once
from kvcompress.eval.data import Conversation, Passage, Question, read_questions
from kvcompress.eval.metrics import STATED
from kvcompress.eval.tasks.base import Case, Task, final_answer
from kvcompress.eval.tasks.prompt import Frame, Prompt, frame_of_chat, turn_for
from kvcompress.eval.tasks.wording import STYLES, THE_DATAS_OWN

MAX_NEW_TOKENS = 32
THINKING_TOKENS = 2048

_INSTRUCTION = "Answer with a short phrase copied from the text."
_NO_ANSWER = "unanswerable"
_FEWEST_CONTEXT_TOKENS = 16


class _Usual(int):
    """The default, told apart from the same number chosen on purpose: a benchmark's own limit replaces only this."""


USUAL_NEW_TOKENS: int = _Usual(MAX_NEW_TOKENS)


class QuestionAnswering(Task):
    """A context that is too long loses its middle, or with `skip_long` is left out. `max_length` lowers the limit.

    A benchmark's question has its own prompt and longest reply, unless `prompt` and `max_new_tokens` are given.
    `first_line` scores only that of a reply. It is the default for short answers to a prompt in plain text, where
    nothing else ends a reply.
    """

    name = "qa"

    def __init__(
        self,
        tokenizer: Tokenizer,
        passages: Sequence[Passage],
        *,
        prompt: Prompt | None = None,
        max_new_tokens: int = USUAL_NEW_TOKENS,
        skip_long: bool = False,
        max_length: int | None = None,
        first_line: bool | None = None,
    ) -> None:
        if not passages or not all(passage.questions for passage in passages) or max_new_tokens < 1:
            raise UsageError("an evaluation needs at least one question for each passage, and one new token")
        self._tokenizer, self._passages, self._prompt = tokenizer, passages, prompt or Prompt()
        self._skip_long, self._max_length = skip_long, max_length
        self._chosen_new_tokens = None if max_new_tokens is USUAL_NEW_TOKENS else max_new_tokens
        self._questions = [question for passage in passages for question in passage.questions]
        self._may_abstain = any(not question.answers for question in self._questions)
        if self._may_abstain and any(question.style == "paper" for question in self._questions):
            raise UsageError(
                f'qasper scores "{_NO_ANSWER}" as a word, but the other data as no answer; evaluate them apart'
            )
        self._has_code = any(question.metric == "edit_similarity" for question in self._questions)  # indentation counts
        self._turn = cache(partial(turn_for, tokenizer, self._prompt))
        self.max_new_tokens = max(map(self._longest_reply, self._questions))

        # One of each kind, so that a prompt that does not suit the data is refused before any work.
        kinds = {(q.style, q.task, bool(q.text), len(q.choices)): q for q in self._questions}
        self._frames = [self._frame(question) for question in kinds.values()]
        for frame, question in zip(self._frames, kinds.values(), strict=True):
            frame.cue(question)
        is_short = all(q.text and (not q.style or q.metric == "hotpot_f1") for q in self._questions)
        self._first_line = is_short and not self._frames[0].is_chat if first_line is None else first_line

    @property
    def settings(self) -> dict[str, Any]:
        prompt, questions = self._prompt, self._questions
        instruction, template = self._wording(questions[0])
        templates = {question.task: self._wording(question)[1] for question in questions}
        is_uniform = len(set(templates.values())) == 1
        metrics = {question.task: self._as_scored(question).metric for question in questions if question.metric}
        return {
            "prompt": self._whose_wording(),
            "instruction": instruction,
            "template": template if is_uniform else None,
            **({} if is_uniform else {"templates": templates}),
            "chat": any(frame.is_chat for frame in self._frames),
            "think": prompt.think,
            "first_line": self._first_line,
            "max_new_tokens": self.max_new_tokens,
            "too_long": "skip" if self._skip_long else "cut",
            "max_length": self._max_length,
            **({"metrics": metrics} if metrics else {}),
        }

    def __len__(self) -> int:
        return len(self._passages)

    def case(self, number: int, positions: int | None) -> Case | int:
        text, questions = self._passages[number]
        frame = self._frame(questions[0])
        if isinstance(text, Conversation) and frame.is_chat:
            frame, text = frame_of_chat(self._tokenizer, self._prompt, text), text.messages[-1]["content"]
        context = encode_prompt(self._tokenizer, frame.before + text)
        cues = [self._cue(frame, question) for question in questions]
        prompts = [encode(self._tokenizer, cue) for cue in cues]
        if not all(prompts):  # a reply begins from a token that is not in the cache
            context, prompts = context[:-1], [context[-1:] + prompt for prompt in prompts]
        endings = (cue or text[-1:] for cue in cues)
        gold = [encode(self._tokenizer, _gold(frame, *pair)) for pair in zip(endings, questions, strict=True)]
        case = Case(context, tuple(map(self._as_scored, questions)), prompts, gold)
        longest = self.new_tokens_for(case)

        limit = min(filter(None, (positions, self._max_length)), default=None)
        after = max(len(prompt) + max(len(answer), longest) for prompt, answer in zip(prompts, gold, strict=True))
        if limit is None or len(context) + after <= limit:
            return case
        opening = 0 if questions[0].style == "chat" else len(encode_prompt(self._tokenizer, frame.before))
        room = limit - after - opening
        # A cut could lose the very values that RULER asks for.
        if self._skip_long or room < _FEWEST_CONTEXT_TOKENS or questions[0].metric in ("all_found", "any_found"):
            return len(questions)
        return case._replace(context=context[: opening + room // 2] + context[room // 2 - room :], cut=True)

    def new_tokens_for(self, case: Case) -> int:
        return max(map(self._longest_reply, case.questions))

    def document_starts(self, case: Case) -> list[int]:
        """A blank line ends a passage."""
        opening = encode_prompt(self._tokenizer, self._frame(case.questions[0]).before)
        starts, text = [min(max(len(opening), 1), len(case.context) - 1)], ""
        for position in range(starts[0], len(case.context)):
            piece = self._tokenizer.decode(case.context[position])
            if text.strip() and text.endswith("\n\n") and not piece.startswith("\n"):
                starts, text = [*starts, position], ""
            text += piece
        if len(starts) == 1:
            warn_once("A context has only one passage, and so nothing to join. A blank line ends a passage.")
        return starts

    @property
    def reading(self) -> object:
        return self._may_abstain, self._first_line, self._has_code

    def read_reply(self, ids: list[int]) -> str:
        reply: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        return reply

    def read_answer(self, ids: list[int]) -> str:
        """What follows any thinking; empty if the model says that there is no answer."""
        answer = final_answer(self._tokenizer, ids, any(frame.opens_thinking for frame in self._frames))
        if self._first_line:
            answer = answer.strip().partition("\n")[0]
        if self._may_abstain and answer.strip().partition("\n")[0].strip().lower().strip('".') == _NO_ANSWER:
            return ""
        return answer if self._has_code else answer.strip()

    def _wording(self, question: Question) -> tuple[str | None, str]:
        """The instruction and the template."""
        prompt, own = self._prompt, self._prompt.template_for(question.task)
        if own and question.style == "chat":
            raise UsageError("a chat's messages are its whole prompt; leave --prompt-template out")
        if own:
            return prompt.instruction, own
        is_chat = self._turn(None) is not None
        if style := STYLES.get(question.style):
            message = style.message + ("" if is_chat or (question.answer_prefix and style.cue.strip()) else style.cue)
            if self._may_abstain and question.style == "passages":
                message = message.replace("\nQuestion: ", f' If they do not say, reply "{_NO_ANSWER}".\nQuestion: ')
            return prompt.instruction, message
        if question.style == "unknown" and prompt.instruction is None:
            raise UsageError(
                f"{question.task or 'the data'} has no questions, and is not a LongBench set whose task is known; "
                "say what to do with --instruction or --prompt-template"
            )
        usual = _INSTRUCTION + (f' If the text does not say, answer "{_NO_ANSWER}".' if self._may_abstain else "")
        usual = usual if question.text else "Summarise the text."
        template = (
            "{context}\n\nQuestion: {question}" if is_chat else "Text: {context}\n\nQuestion: {question}\nAnswer:"
        )
        return usual if prompt.instruction is None else prompt.instruction, template

    def _whose_wording(self) -> str:
        prompt = self._prompt
        if prompt.template or prompt.templates:
            return prompt.source or "the user's own"
        owners = {"the data's own" if q.style in THE_DATAS_OWN else "kvcompress's own" for q in self._questions}
        return " and ".join(sorted(owners)) + (", with the user's instruction" if prompt.instruction else "")

    def _frame(self, question: Question) -> Frame:
        instruction, template = self._wording(question)
        is_chat = question.style not in STYLES or STYLES[question.style].chat
        return Frame.of(self._turn(instruction) if is_chat else None, instruction, template)

    def _cue(self, frame: Frame, question: Question) -> str:
        is_thinking = frame.opens_thinking or (frame.is_chat and self._prompt.think)
        prefix = "" if is_thinking else question.answer_prefix  # which would answer in place of the thinking
        return frame.cue(question) + prefix

    def _longest_reply(self, question: Question) -> int:
        usual = STYLES[question.style].max_new_tokens if question.style in STYLES else MAX_NEW_TOKENS
        return self._chosen_new_tokens or (question.max_new_tokens or usual) + THINKING_TOKENS * self._prompt.think

    def _as_scored(self, question: Question) -> Question:
        is_strict = question.metric == "choice" and STATED in (self._prompt.template_for(question.task) or "")
        return question._replace(metric="choice_as_stated") if is_strict else question


def _gold(frame: Frame, cue: str, question: Question) -> str:
    """The reply whose probability is measured."""
    listed = ", ".join(question.answers) if question.metric == "all_found" else ""
    reply = question.solution or listed or (question.answers or (_NO_ANSWER,))[0]
    begins_the_turn = frame.is_chat and cue.endswith(frame.after)
    return reply if begins_the_turn or cue[-1:].isspace() or question.style == "code" else f" {reply}"


def task_for(tokenizer: Tokenizer, data: Any) -> Task:
    """A task as it is. Passages, and whatever `read_questions` reads, mean `qa`."""
    if isinstance(data, Task):
        return data
    are_passages = isinstance(data, list | tuple) and all(isinstance(item, Passage) for item in data)
    return QuestionAnswering(tokenizer, data if are_passages else read_questions(data))
