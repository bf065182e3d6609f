"""An evaluation whose answers vLLM decodes. If Transformers prefills, it has let go of the model before vLLM starts."""

import gc
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch

from kvcompress.codecs.transform.profile import Profile
from kvcompress.codecs.transform.profile_home import profile_for_cache
from kvcompress.connectors.transformers.calibration.run import ensure_profile
from kvcompress.connectors.transformers.loading import choose_dtypes, load_model
from kvcompress.connectors.transformers.options import ModelOptions
from kvcompress.connectors.transformers.ranks import Ranks
from kvcompress.connectors.vllm.offline import NOT_EXCHANGEABLE, Offline, offline_vllm, require_usable
from kvcompress.core.cache import KVCache
from kvcompress.core.errors import UnsupportedError, UsageError
from kvcompress.core.progress import track
from kvcompress.dumps.io import load_dump, save_dump
from kvcompress.eval import runner
from kvcompress.eval.contenders import check_model, need_profile
from kvcompress.eval.engines import EngineFacts, Reply, TransformersEngine
from kvcompress.eval.journal import digest_of
from kvcompress.eval.results import Evaluation
from kvcompress.eval.tasks import Case


class _Prefilled:
    """Transformers' caches, uncompressed, until vLLM is ready for them."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._seconds = folder, dict[str, float]()
        self.context_length: int | None = None

    def fill(
        self, options: ModelOptions, plan: runner.Plan, profile: Profile | None, limit: int | None
    ) -> Profile | None:
        """Returns the codecs' profile."""
        model, tokenizer, cache_dtype = load_model(options)
        engine = TransformersEngine(model, tokenizer, cache_dtype)
        self.context_length = min(filter(None, (engine.facts.context_length, limit)), default=None)
        profile = ensure_profile(model, tokenizer, profile) if need_profile(plan.codecs) else None
        for number in track(range(len(plan.task)), "Prefilling in Transformers", len(plan.task)):
            if isinstance(case := plan.task.case(number, self.context_length), Case):
                cache, self._seconds[digest_of(case.context)] = engine.prefill(case.context)
                save_dump(cache, self._folder / digest_of(case.context))
        return profile

    def take(self, context: list[int]) -> tuple[KVCache, float]:
        if (name := digest_of(context)) not in self._seconds:
            raise UsageError("vLLM takes fewer positions than Transformers; give it as --engine-arg max_model_len=N")
        return load_dump(self._folder / name), self._seconds[name]


class _VllmEngine:
    model = None

    def __init__(
        self, vllm: Offline, options: ModelOptions, arguments: Mapping[str, Any], prefilled: _Prefilled | None
    ) -> None:
        self._vllm, self._prefilled = vllm, prefilled
        source, model, cpu = "transformers" if prefilled else "vllm", vllm.namespace.model, torch.device("cpu")
        length = min(filter(None, (vllm.context_length, prefilled.context_length if prefilled else None)))
        settings = {"stop_ids": sorted(vllm.stop_ids), **arguments}
        self.facts = EngineFacts("vllm", source, model, *choose_dtypes(options), cpu, length, settings)

    def prefill(self, context: list[int]) -> tuple[KVCache, float]:
        if self._prefilled:
            return self._prefilled.take(context)
        started = perf_counter()
        (cache,) = self._vllm.prefill(context)
        return cache, perf_counter() - started

    def extend(self, cache: KVCache, context: list[int]) -> KVCache:
        raise UnsupportedError("several turns need Transformers as the engine")

    def ask(self, caches: Sequence[KVCache], case: Case, max_new_tokens: int) -> list[list[Reply]]:
        return [self._ask(cache, case, max_new_tokens) for cache in caches]

    def _ask(self, cache: KVCache, case: Case, max_new_tokens: int) -> list[Reply]:
        prompts, predictions = [case.context + prompt for prompt in case.prompts], []
        with self._vllm.resumed(cache) as resumed:
            replies = resumed.replies(prompts, max_new_tokens) if max_new_tokens else [[] for _ in prompts]
            for prompt, gold in zip(prompts, case.gold, strict=True):
                # A request for each token, since one for the prompt's logprobs would load nothing.
                predictions.append(resumed.predictions([prompt + gold[:count] for count in range(len(gold))]))
        return list(map(Reply, replies, predictions))


def evaluate_in_vllm(
    options: ModelOptions,
    arguments: Mapping[str, Any],
    plan: runner.Plan,
    profile: Profile | None,
    prefill_in_transformers: bool,
) -> Evaluation:
    """`arguments` are for `vllm.LLM`."""
    check_model(plan.codecs, None)
    require_usable(options, arguments)
    with TemporaryDirectory(prefix="kvcompress-") as scratch:
        prefilled = _Prefilled(Path(scratch)) if prefill_in_transformers else None
        if prefilled:
            limit = arguments.get("max_model_len")
            profile = prefilled.fill(options, plan, profile, limit if isinstance(limit, int) and limit > 0 else None)
            gc.collect()
            if torch.accelerator.is_available():
                torch.get_device_module().empty_cache()
        with offline_vllm(options, arguments) as vllm:
            if prefilled and not vllm.exchanges:
                raise UnsupportedError(NOT_EXCHANGEABLE)
            profile = profile_for_cache(vllm.namespace.shape, profile) if need_profile(plan.codecs) else None
            return runner.run(_VllmEngine(vllm, options, arguments, prefilled), plan, profile, Ranks())
