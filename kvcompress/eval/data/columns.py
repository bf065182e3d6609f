"""Which of a file's columns play which part."""

import re
from collections.abc import Iterable, Mapping

from kvcompress.core.errors import InputError, UsageError

# For each part, its usual names. One in the first group wins over any in the second.
_NAMES = {
    "context": (("context",), ("passage", "paragraph", "document", "article", "story", "text")),
    "question": (("question",), ("query", "input", "prompt")),
    "answers": (
        ("answers", "answer"),
        ("gold", "goldanswer", "answertext", "target", "reference", "references", "output"),
    ),
    "id": (("id",), ("qid", "questionid", "uid")),
    "impossible": (("isimpossible",), ()),
}
REQUIRED = ("context", "question", "answers")


def plain_name(name: object) -> str:
    """Without case, spaces or punctuation, so that `Question ID` is `question_id`."""
    return re.sub(r"[\W_]", "", str(name)).casefold()


class Columns:
    """`chosen` maps parts to the user's own names for them."""

    def __init__(self, chosen: Mapping[str, str] | None = None) -> None:
        self._chosen = {"answers" if part == "answer" else part: name for part, name in (chosen or {}).items()}
        if unknown := self._chosen.keys() - _NAMES.keys():
            raise UsageError(f"{unknown.pop()!r} is no part of a question; choose from {', '.join(_NAMES)}")

    def recognises(self, names: Iterable[str]) -> int:
        """How many of the required parts these names could play."""
        return sum(bool(self._candidates(part, list(names))) for part in REQUIRED)

    def among(self, names: Iterable[str]) -> dict[str, str]:
        """The name for each part that has one."""
        names, found = list(names), {}
        for part in _NAMES:
            candidates = self._candidates(part, names)
            if len(candidates) == 1:
                found[part] = candidates[0]
            elif part in REQUIRED or part in self._chosen:
                listed = ", ".join(repr(str(name)[:30]) for name in (candidates or names)[:20])
                problem = f"each of {listed} could be the {part}" if candidates else f"none of {listed} is the {part}"
                raise InputError(f"{problem}; name it with --column {part}=NAME")
        return found

    def _candidates(self, part: str, names: list[str]) -> list[str]:
        if (chosen := self._chosen.get(part)) is not None:
            exact = [name for name in names if name == chosen]
            return exact or [name for name in names if plain_name(name) == plain_name(chosen)]
        taken = set(map(plain_name, self._chosen.values()))
        groups = ([name for name in names if plain_name(name) in set(usual) - taken] for usual in _NAMES[part])
        return next(filter(None, groups), [])
