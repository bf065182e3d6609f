"""An evaluation as files and as terminal tables."""

from importlib.metadata import packages_distributions, version

import msgspec
from rich.table import Table

from kvcompress.core.display import plain, readable_size, table
from kvcompress.eval.results import Evaluation


def results_json(result: Evaluation, data: str) -> bytes:
    settings = msgspec.structs.asdict(result)
    del settings["runs"]
    # A build of vLLM may have a name of its own.
    vllm = packages_distributions().get("vllm", [])[:1] if result.engine == "vllm" else []
    versions = {package: version(package) for package in ("kvcompress", "torch", "transformers", *vllm)}
    report = {"codecs": result.summaries, "data": data, "questions": result.questions, **settings, "versions": versions}
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


def answers_jsonl(result: Evaluation) -> bytes:
    """A line for each question, with every codec's answer."""
    lines = []
    for number, first in enumerate(result.runs[0].answers):
        answers = {run.codec: run.answers[number].text for run in result.runs}
        question = first.question
        lines.append({"id": question.id, "question": question.text, "gold": question.answers, "answers": answers})
    return msgspec.json.Encoder().encode_lines(lines)


def conditions(result: Evaluation) -> str:
    """What a ratio must be quoted with."""
    lines = [
        f"{result.model}: {result.questions} questions on {result.contexts} contexts of "
        f"{result.context_tokens / result.contexts:.0f} tokens on average.",
        f"Ratios are against the {result.cache_dtype} cache. Prefill took {result.prefill_seconds:.1f} s in "
        f"{result.dtype}, by {result.prefill_engine}; {result.engine} decoded. Entropy kernel: {result.kernel}.",
    ]
    profiles = {run.profile: run.profile_bytes for run in result.runs if run.profile_bytes}
    lines += [f"Profile {name} takes {readable_size(size)} once, not counted." for name, size in profiles.items()]
    return "\n".join(lines)


def summary_table(result: Evaluation) -> Table:
    shown = table("codec", "stored", "ratio", "F1", "EM", "KL", "same", "encode", "decode", numbers_from=1)
    for row in result.summaries:
        shown.add_row(
            plain(row.codec),
            readable_size(row.stored_bytes),
            f"{row.ratio:.2f}",
            f"{row.f1:.1f}",
            f"{row.exact_match:.1f}",
            f"{row.kl:.4f}",
            f"{row.same_answers:.0f}%",
            f"{row.encode_seconds:.2f} s",
            f"{row.decode_seconds:.2f} s",
        )
    return shown


def answers_table(result: Evaluation) -> Table:
    shown = table("question", *(run.codec for run in result.runs))
    shown.show_lines = True
    for answers in zip(*(run.answers for run in result.runs), strict=True):
        shown.add_row(plain(answers[0].question.text), *(plain(answer.text) for answer in answers))
    return shown
