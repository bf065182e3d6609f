"""The smallest codec within a user's bounds."""

from typing import NamedTuple

from kvcompress.eval.results import CodecSummary, Evaluation


class Verdict(NamedTuple):
    max_f1_drop: float | None
    max_kl: float | None
    passing: list[str]
    smallest: str | None
    certain: bool  # its intervals are within the bounds too

    def __str__(self) -> str:
        bounds = [f"an F1 drop of {self.max_f1_drop:g}"] if self.max_f1_drop is not None else []
        within = " and ".join(bounds + ([f"a KL of {self.max_kl:g}"] if self.max_kl is not None else []))
        if self.smallest is None:
            return f"No codec stays within {within}."
        doubt = "" if self.certain else " There are too few questions to be sure of that."
        return f"The smallest codec within {within} is {self.smallest}.{doubt}"


def judge(result: Evaluation, max_f1_drop: float | None = None, max_kl: float | None = None) -> Verdict:
    """A codec passes on its measured figures. The uncompressed run does not compete."""

    def is_within(row: CodecSummary, f1_end: str, kl_end: str) -> bool:
        f1 = 0 if max_f1_drop is None else getattr(row.differences["f1"], f1_end)
        kl = 0 if max_kl is None else getattr(row.differences["kl"], kl_end)
        return None not in (f1, kl) and -f1 <= (max_f1_drop or 0) and kl <= (max_kl or 0)

    passing = [row for row in result.summaries[1:] if is_within(row, "value", "value")]
    best = min(passing, key=lambda row: row.stored_bytes, default=None)
    certain = best is not None and is_within(best, "low", "high")
    if best and certain and max_f1_drop is not None and best.differences["kl"].value:
        # If no score changed, resampling shows no spread, though up to about 3 in n contexts could still have lost.
        unchanged = best.differences["f1"].low == best.differences["f1"].high
        certain = not unchanged or 100 * 3 / len(result.outcomes) <= max_f1_drop
    return Verdict(max_f1_drop, max_kl, [row.codec for row in passing], best.codec if best else None, certain)
