"""Runs an evaluation: each context is prefilled once, and every question is asked on each codec's copy of it."""

from collections.abc import Sequence
from time import perf_counter

import torch

from kvcompress.codecs.base import Codec
from kvcompress.codecs.compression import compress, decompress
from kvcompress.codecs.entropy import active_kernel
from kvcompress.codecs.registry import parse_spec
from kvcompress.codecs.transform.profile_home import ProfileLike
from kvcompress.connectors.transformers.batch import continue_prompts, divergences, predict_answers
from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.calibration.run import ensure_profile
from kvcompress.connectors.transformers.extraction import extract, gather
from kvcompress.connectors.transformers.forward import Model, Tokenizer, context_length, evaluating
from kvcompress.connectors.transformers.identity import identify
from kvcompress.core.cache import KVCache
from kvcompress.core.dtypes import dtype_name
from kvcompress.core.errors import InputError, UsageError
from kvcompress.core.progress import track
from kvcompress.eval import metrics
from kvcompress.eval.data import Passage
from kvcompress.eval.qa import QuestionAnswering, Tokenised
from kvcompress.eval.results import MAX_NEW_TOKENS, Answer, CodecRun, Evaluation

# Each question in a batch gets its own copy of the context's cache.
_BATCH_QUESTIONS, _BATCH_BYTES = 8, 2**30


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
    if not passages or max_new_tokens < 1:
        raise UsageError("an evaluation needs at least one question and one new token")
    specs = {text: parse_spec(text) for text in codecs if text != "none"}
    task = QuestionAnswering(model, tokenizer, passages)
    _check_lengths(model, task, passages, max_new_tokens)

    runs: list[tuple[CodecRun, Codec | None]] = [(CodecRun("none", "none"), None)]
    for text, (codec_type, settings) in specs.items():
        used = ensure_profile(model, tokenizer, profile) if codec_type.needs_profile else None
        codec = codec_type(settings, used)
        runs.append((CodecRun(text, codec.spec, used.id if used else None, used.nbytes if used else None), codec))

    identity, dtypes = identify(model), (dtype_name(model.dtype), dtype_name(cache_dtype or model.dtype))
    result = Evaluation(identity.name, identity.digest, *dtypes, active_kernel(), max_new_tokens, [r for r, _ in runs])
    with evaluating(model):
        for passage in track(passages, "Answering on each context", len(passages)):
            tokenised, started = task.tokenise(passage), perf_counter()
            cache = gather(model, extract(model, tokenised.context, dtype=cache_dtype))
            result.prefill_seconds += _seconds_since(started, model.device)
            result.contexts += 1
            result.context_tokens += cache.tokens
            asker = _Asker(model, task, passage, tokenised, max_new_tokens)
            for run, chosen in runs:
                run.answers += asker.ask(_round_trip(cache, chosen, run, model.device))
    return result


def _check_lengths(model: Model, task: QuestionAnswering, passages: Sequence[Passage], max_new_tokens: int) -> None:
    limit = context_length(model)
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
    run.encode_seconds += _seconds_since(started, device)
    run.stored_bytes += len(data)
    started = perf_counter()
    restored = decompress(data, profile=codec.profile, device=device)
    run.decode_seconds += _seconds_since(started, device)
    return restored


def _seconds_since(started: float, device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return perf_counter() - started


class _Asker:
    """Asks one passage's questions. The first cache that it is given is the reference for KL."""

    def __init__(
        self, model: Model, task: QuestionAnswering, passage: Passage, tokenised: Tokenised, max_new_tokens: int
    ) -> None:
        self._model, self._task, self._max_new_tokens = model, task, max_new_tokens
        self._questions, self._tokenised = passage.questions, tokenised
        self._reference: list[torch.Tensor] = []

    def ask(self, cache: KVCache) -> list[Answer]:
        model, size = self._model, max(1, min(_BATCH_QUESTIONS, _BATCH_BYTES // cache.nbytes))
        replies, predictions, uncached = [], [], self._tokenised.context[cache.tokens :]
        for at in range(0, len(self._questions), size):
            prompts = [uncached + prompt for prompt in self._tokenised.prompts[at : at + size]]
            gold = self._tokenised.gold[at : at + size]
            predictions += predict_answers(model, to_transformers(model, [cache] * len(prompts)), prompts, gold)
            past, lengths = to_transformers(model, [cache] * len(prompts)), [self._max_new_tokens] * len(prompts)
            replies += continue_prompts(model, past, prompts, lengths, _greedy, self._task.stop_ids)
        self._reference = self._reference or predictions

        answers = []
        for question, reply, ours, reference in zip(
            self._questions, replies, predictions, self._reference, strict=True
        ):
            text, kl = self._task.read_answer(reply), float(divergences(reference, ours).sum())
            scores = metrics.f1(text, question.answers), metrics.exact_match(text, question.answers)
            answers.append(Answer(question, text, *scores, kl_sum=kl, gold_tokens=len(ours)))
        return answers


def _greedy(logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(-1)
