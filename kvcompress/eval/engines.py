"""What an evaluation needs of an engine, and Transformers as one."""

from typing import NamedTuple, Protocol

import torch

from kvcompress.connectors.transformers.batch import continue_prompts, predict_answers
from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.extraction import extract, gather
from kvcompress.connectors.transformers.forward import Model, Tokenizer, context_length, evaluating
from kvcompress.connectors.transformers.identity import identify
from kvcompress.connectors.transformers.prompts import end_ids
from kvcompress.core.cache import KVCache
from kvcompress.core.layout import ModelId
from kvcompress.eval.qa import Tokenised

# Each question in a batch gets its own copy of the context's cache.
_BATCH_QUESTIONS, _BATCH_BYTES = 8, 2**30


class EngineFacts(NamedTuple):
    name: str
    prefilled_by: str
    model: ModelId
    dtype: torch.dtype
    cache_dtype: torch.dtype
    device: torch.device  # where caches are restored
    context_length: int | None


class Reply(NamedTuple):
    ids: list[int]  # greedy, without the token that ends it
    predictions: torch.Tensor  # [gold tokens, vocabulary] log-probabilities, given the gold answer so far


class Engine(Protocol):
    facts: EngineFacts

    def prefill(self, context: list[int]) -> KVCache:
        """With all layers and heads."""

    def ask(self, cache: KVCache, tokenised: Tokenised, max_new_tokens: int) -> list[Reply]:
        """Goes on from `cache`, which stands for the context, with each of the prompts."""


class TransformersEngine:
    def __init__(self, model: Model, tokenizer: Tokenizer, cache_dtype: torch.dtype | None) -> None:
        self._model, self._cache_dtype, self._stop_ids = model, cache_dtype, end_ids(model, tokenizer)
        dtypes, length = (model.dtype, cache_dtype or model.dtype), context_length(model)
        self.facts = EngineFacts("transformers", "transformers", identify(model), *dtypes, model.device, length)

    def prefill(self, context: list[int]) -> KVCache:
        return gather(self._model, extract(self._model, context, dtype=self._cache_dtype))

    def ask(self, cache: KVCache, tokenised: Tokenised, max_new_tokens: int) -> list[Reply]:
        model, size = self._model, max(1, min(_BATCH_QUESTIONS, _BATCH_BYTES // cache.nbytes))
        replies, predictions, uncached = [], [], tokenised.context[cache.tokens :]
        with evaluating(model):
            for at in range(0, len(tokenised.prompts), size):
                prompts = [uncached + prompt for prompt in tokenised.prompts[at : at + size]]
                gold = tokenised.gold[at : at + size]
                predictions += predict_answers(model, to_transformers(model, [cache] * len(prompts)), prompts, gold)
                past, lengths = to_transformers(model, [cache] * len(prompts)), [max_new_tokens] * len(prompts)
                replies += continue_prompts(model, past, prompts, lengths, _greedy, self._stop_ids)
        return list(map(Reply, replies, predictions))


def _greedy(logits: torch.Tensor) -> torch.Tensor:
    return logits.argmax(-1)
