"""Runs an evaluation: each context is prefilled once, and every question is asked on each codec's copy of it."""

from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter

import torch

from kvcompress.codecs.base import Codec
from kvcompress.codecs.compression import compress, decompress
from kvcompress.codecs.entropy import active_kernel
from kvcompress.codecs.registry import parse_spec
from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import ProfileLike
from kvcompress.connectors.transformers.batch import divergences
from kvcompress.connectors.transformers.calibration.run import ensure_profile
from kvcompress.connectors.transformers.forward import Model, Tokenizer
from kvcompress.core.cache import KVCache
from kvcompress.core.dtypes import dtype_name
from kvcompress.core.errors import InputError, UsageError
from kvcompress.core.progress import track
from kvcompress.eval import metrics
from kvcompress.eval.data import Passage, Question
from kvcompress.eval.engines import Engine, Reply, TransformersEngine
from kvcompress.eval.qa import QuestionAnswering
from kvcompress.eval.results import MAX_NEW_TOKENS, Answer, CodecRun, Evaluation


def evaluate(
    model: Model,
    tokenizer: Tokenizer,
    passages: Sequence[Passage],
    codecs: Sequence[str],
    *,
    profile: ProfileLike | None = None,
    cache_dtype: torch.dtype | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
) -> Evaluation:
    """Greedy answers from each codec's restored cache, beside those from the cache itself.

    Caches are rounded to `cache_dtype` in every run. A codec that needs a profile and finds none calibrates.
    """
    engine, task = TransformersEngine(model, tokenizer, cache_dtype), QuestionAnswering(tokenizer, passages)
    return run(engine, task, passages, codecs, partial(ensure_profile, model, tokenizer, profile), max_new_tokens)


def need_profile(codecs: Sequence[str]) -> bool:
    needs = [parse_spec(text).codec_type.needs_profile for text in codecs]  # every spec is checked
    return any(needs)


def run(
    engine: Engine,
    task: QuestionAnswering,
    passages: Sequence[Passage],
    codecs: Sequence[str],
    find_profile: Callable[[], Profile],
    max_new_tokens: int,
) -> Evaluation:
    if not passages or max_new_tokens < 1:
        raise UsageError("an evaluation needs at least one question and one new token")
    check_lengths(engine, task, passages, max_new_tokens)
    profile, facts = find_profile() if need_profile(codecs) else None, engine.facts

    runs: list[tuple[CodecRun, Codec | None]] = [(CodecRun("none", "none"), None)]
    for text, (codec_type, settings) in {text: parse_spec(text) for text in codecs if text != "none"}.items():
        used = profile if codec_type.needs_profile else None
        codec = codec_type(settings, used)
        runs.append((CodecRun(text, codec.spec, used.id if used else None, used.nbytes if used else None), codec))

    result = Evaluation(
        model=facts.model.name,
        model_digest=facts.model.digest,
        engine=facts.name,
        prefill_engine=facts.prefilled_by,
        dtype=dtype_name(facts.dtype),
        cache_dtype=dtype_name(facts.cache_dtype),
        kernel=active_kernel(),
        max_new_tokens=max_new_tokens,
        runs=[found for found, _ in runs],
    )
    for passage in track(passages, "Answering on each context", len(passages)):
        tokenised, started = task.tokenise(passage), perf_counter()
        cache = engine.prefill(tokenised.context)
        result.prefill_seconds += seconds_since(started, facts.device)
        result.contexts += 1
        result.context_tokens += cache.tokens
        references: list[Reply] = []
        for found, chosen in runs:
            replies = engine.ask(_round_trip(cache, chosen, found, facts.device), tokenised, max_new_tokens)
            references = references or replies
            found.answers += map(partial(_scored, task), passage.questions, replies, references)
    return result


def check_lengths(engine: Engine, task: QuestionAnswering, passages: Sequence[Passage], max_new_tokens: int) -> None:
    limit = engine.facts.context_length
    for passage in passages:
        context, prompts, gold = task.tokenise(passage)
        for question, prompt, answer in zip(passage.questions, prompts, gold, strict=True):
            needed = len(context) + len(prompt) + max(len(answer), max_new_tokens)
            if limit and needed > limit:
                raise InputError(f"question {question.id} needs {needed} positions, but the model has {limit}")


def _round_trip(cache: KVCache, codec: Codec | None, run: CodecRun, device: torch.device) -> KVCache:
    run.raw_bytes += cache.nbytes
    if codec is None:
        run.stored_bytes += cache.nbytes
        return cache
    started = perf_counter()
    data = compress(cache, codec)
    run.encode_seconds += seconds_since(started, device)
    run.stored_bytes += len(data)
    started = perf_counter()
    restored = decompress(data, profile=codec.profile, device=device)
    run.decode_seconds += seconds_since(started, device)
    return restored


def seconds_since(started: float, device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return perf_counter() - started


def _scored(task: QuestionAnswering, question: Question, reply: Reply, reference: Reply) -> Answer:
    text, kl = task.read_answer(reply.ids), float(divergences(reference.predictions, reply.predictions).sum())
    scores = metrics.f1(text, question.answers), metrics.exact_match(text, question.answers)
    return Answer(question, text, *scores, kl_sum=kl, gold_tokens=len(reply.predictions))
