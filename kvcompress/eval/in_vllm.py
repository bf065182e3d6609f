"""An evaluation whose answers vLLM decodes. If Transformers prefills, it has let go of the model before vLLM starts."""

import gc
import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import torch

from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import profile_for_cache
from kvcompress.connectors.transformers.calibration.run import ensure_profile
from kvcompress.connectors.transformers.loading import choose_dtypes, load_model, load_tokenizer
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.connectors.vllm.offline import NOT_EXCHANGEABLE, Offline, offline_vllm, require_usable
from kvcompress.core.cache import KVCache
from kvcompress.core.dump import load_dump, save_dump
from kvcompress.core.errors import UnsupportedError
from kvcompress.core.progress import track
from kvcompress.eval import runner
from kvcompress.eval.data import Passage
from kvcompress.eval.engines import EngineFacts, Reply, TransformersEngine
from kvcompress.eval.qa import QuestionAnswering, Tokenised
from kvcompress.eval.results import Evaluation


class _Prefilled(NamedTuple):
    folder: Path

    def path(self, context: list[int]) -> Path:
        return self.folder / f"{hashlib.sha256(repr(context).encode()).hexdigest()}.safetensors"


class _VllmEngine:
    def __init__(self, vllm: Offline, options: ModelOptions, prefilled: _Prefilled | None) -> None:
        self._vllm, self._prefilled = vllm, prefilled
        source, model = "transformers" if prefilled else "vllm", vllm.namespace.model
        self.facts = EngineFacts(
            "vllm", source, model, *choose_dtypes(options), torch.device("cpu"), vllm.context_length
        )

    def prefill(self, context: list[int]) -> KVCache:
        if self._prefilled:
            return load_dump(self._prefilled.path(context))
        (cache,) = self._vllm.prefill(context)
        return cache

    def ask(self, cache: KVCache, tokenised: Tokenised, max_new_tokens: int) -> list[Reply]:
        prompts, predictions = [tokenised.context + prompt for prompt in tokenised.prompts], []
        with self._vllm.resumed(cache) as resumed:
            replies = resumed.replies(prompts, max_new_tokens)
            for prompt, gold in zip(prompts, tokenised.gold, strict=True):
                # A request for each token, since one for the prompt's logprobs would load nothing.
                predictions.append(resumed.predictions([prompt + gold[:count] for count in range(len(gold))]))
        return list(map(Reply, replies, predictions))


def evaluate_in_vllm(
    options: ModelOptions,
    arguments: Mapping[str, Any],
    passages: Sequence[Passage],
    codecs: Sequence[str],
    *,
    prefill_in_transformers: bool,
    profile: Profile | None,
    max_new_tokens: int,
) -> Evaluation:
    """`arguments` are for `vllm.LLM`. Transformers' caches wait in a scratch folder, uncompressed."""
    require_usable(options, arguments)
    task, seconds = QuestionAnswering(load_tokenizer(options), passages), None
    with TemporaryDirectory(prefix="kvcompress-") as scratch:
        prefilled = _Prefilled(Path(scratch)) if prefill_in_transformers else None
        if prefilled:
            profile, seconds = _prefill(options, task, passages, codecs, profile, prefilled, max_new_tokens)
            gc.collect()
            if torch.accelerator.is_available():
                torch.get_device_module().empty_cache()
        with offline_vllm(options, arguments) as vllm:
            if prefilled and not vllm.exchanges:
                raise UnsupportedError(NOT_EXCHANGEABLE)
            find_profile = partial(profile_for_cache, vllm.namespace.shape, profile)
            result = runner.run(
                _VllmEngine(vllm, options, prefilled), task, passages, codecs, find_profile, max_new_tokens
            )
    result.prefill_seconds = result.prefill_seconds if seconds is None else seconds
    return result


def _prefill(
    options: ModelOptions,
    task: QuestionAnswering,
    passages: Sequence[Passage],
    codecs: Sequence[str],
    profile: Profile | None,
    prefilled: _Prefilled,
    max_new_tokens: int,
) -> tuple[Profile | None, float]:
    """Returns the codecs' profile, and the time that prefill took."""
    model, tokenizer, cache_dtype = load_model(options)
    engine, seconds = TransformersEngine(model, tokenizer, cache_dtype), 0.0
    runner.check_lengths(engine, task, passages, max_new_tokens)
    profile = ensure_profile(model, tokenizer, profile) if runner.need_profile(codecs) else None
    for passage in track(passages, "Prefilling in Transformers", len(passages)):
        context, started = task.tokenise(passage).context, perf_counter()
        cache = engine.prefill(context)
        seconds += runner.seconds_since(started, model.device)
        save_dump(cache, prefilled.path(context))
    return profile, seconds
