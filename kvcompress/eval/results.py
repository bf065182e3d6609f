"""What an evaluation finds."""

from statistics import fmean

from msgspec import Struct

from kvcompress.eval.data import Question

MAX_NEW_TOKENS = 32


class Answer(Struct, frozen=True):
    question: Question
    text: str
    f1: float
    exact_match: float
    kl_sum: float
    gold_tokens: int


class CodecRun(Struct):
    """One codec's answers and costs, added up over the passages."""

    codec: str  # as the user spelled it
    settings: str  # as it ran
    profile: str | None = None
    profile_bytes: int | None = None
    raw_bytes: int = 0
    stored_bytes: int = 0
    encode_seconds: float = 0.0
    decode_seconds: float = 0.0
    answers: list[Answer] = []

    def summary(self, uncompressed: "CodecRun") -> "CodecSummary":
        pairs = zip(self.answers, uncompressed.answers, strict=True)
        return CodecSummary(
            codec=self.codec,
            ratio=self.raw_bytes / self.stored_bytes,
            f1=100 * fmean(answer.f1 for answer in self.answers),
            exact_match=100 * fmean(answer.exact_match for answer in self.answers),
            kl=sum(answer.kl_sum for answer in self.answers) / sum(answer.gold_tokens for answer in self.answers),
            same_answers=100 * fmean(ours.text == theirs.text for ours, theirs in pairs),
            raw_bytes=self.raw_bytes,
            stored_bytes=self.stored_bytes,
            encode_seconds=self.encode_seconds,
            decode_seconds=self.decode_seconds,
            settings=self.settings,
            profile=self.profile,
            profile_bytes=self.profile_bytes,
        )


class CodecSummary(Struct, frozen=True):
    """`f1`, `exact_match` and `same_answers` run from 0 to 100; `kl` is in nats per token of the gold answer."""

    codec: str
    ratio: float
    f1: float
    exact_match: float
    kl: float
    same_answers: float
    raw_bytes: int
    stored_bytes: int
    encode_seconds: float
    decode_seconds: float
    settings: str
    profile: str | None
    profile_bytes: int | None


class Evaluation(Struct):
    """The uncompressed run comes first."""

    model: str
    model_digest: str
    engine: str
    prefill_engine: str
    dtype: str
    cache_dtype: str
    kernel: str
    max_new_tokens: int
    runs: list[CodecRun]
    contexts: int = 0
    context_tokens: int = 0
    prefill_seconds: float = 0.0

    @property
    def questions(self) -> int:
        return len(self.runs[0].answers)

    @property
    def summaries(self) -> list[CodecSummary]:
        return [run.summary(self.runs[0]) for run in self.runs]
