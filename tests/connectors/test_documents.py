"""Retrieved documents: cached alone, and joined in any order."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from support import models
from support.caches import rms_error
from support.families import FAMILIES
from support.models import TokenCounter, random_ids

import kvcompress as kvc
from kvcompress.connectors.transformers.forward import cache_argument
from kvcompress.connectors.transformers.joining import join_documents, joinable_ropes
from kvcompress.connectors.transformers.joining_settings import Joining
from kvcompress.eval.tasks.drift import Drift

OPENING, QUESTION = random_ids(8, 10), random_ids(6, 11)
DOCUMENTS = [random_ids(size, size) for size in (30, 50, 40)]
WHOLE = torch.cat([OPENING, *DOCUMENTS])
ONE = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def built(family):
    return models.build(FAMILIES[family][0], **FAMILIES[family][1])


def joined(model, **how):
    caches = [kvc.extract(model, torch.cat([OPENING, document])) for document in DOCUMENTS]
    return join_documents(model, joinable_ropes(model), caches, len(OPENING), QUESTION, Joining(**how))


@pytest.mark.parametrize("family", ["grouped", "partial RoPE", "interleaved RoPE", "scaled RoPE", "latent"])
def test_keys_are_turned_to_their_places_and_recomputing_all_gives_the_whole_prompts_cache(family):
    model = built(family)
    exact, apart = kvc.extract(model, WHOLE), joined(model, recompute=0)
    assert apart.layout.lossy and apart.token_ids.equal(WHOLE)
    # In the first layer a token's key depends only on its position.
    assert rms_error(apart.select(layers=[0]), exact.select(layers=[0])) < 1e-3 < 0.1 < rms_error(apart, exact)
    assert rms_error(joined(model, recompute=1), exact) < 1e-3


def recomputed(model, **how):
    settings = {"recompute": 0}, how | {"shift": False}
    before, after = (joined(model, **each).layers[1].tensors["value"] for each in settings)
    return set(before.ne(after).any(2).any(0).nonzero()[:, 0].tolist())


def test_the_tokens_that_the_question_attends_to_most_are_recomputed():
    model = models.build()
    model.set_attn_implementation("eager")
    past = kvc.inject(model, joined(model, recompute=0), torch.cat([WHOLE, QUESTION]))
    attentions = model(QUESTION[None], **{cache_argument(model): past}, output_attentions=True).attentions
    scores = torch.cat(attentions).sum((0, 1, 2))[38 : len(WHOLE)]
    assert recomputed(model, recompute=0.1) == set((38 + scores.topk(12).indices).tolist())


def test_or_those_that_drift_most_in_the_second_layer(tiny):
    exact, apart = (cache.layers[1].tensors["value"] for cache in (kvc.extract(tiny, WHOLE), joined(tiny, recompute=0)))
    drift = (exact - apart).square().sum((0, 2))
    assert recomputed(tiny, recompute=0.1, by="drift") == set(drift.topk(12).indices.tolist())


def test_a_shift_moves_the_later_documents_other_tokens_by_the_mean_change(tiny):
    settings = {"recompute": 0}, {"recompute": 0.1, "shift": False}, {"recompute": 0.1}
    apart, plain, shifted = (joined(tiny, **how).layers[1].tensors["value"] for how in settings)
    is_stale = plain.eq(apart).all(2).all(0) & torch.arange(len(WHOLE)).ge(38)
    mean = (plain - apart).sum(1, keepdim=True) / 12
    torch.testing.assert_close(shifted, plain + mean * is_stale[:, None])


def test_each_document_is_computed_once_for_each_tenant_and_nothing_joined_is_stored(tiny):
    kvc.namespace(tiny)
    with kvc.Store("memory://") as store:
        ours, theirs = (kvc.Documents(tiny, store, OPENING, salt=salt, recompute=0.25) for salt in ("ours", "theirs"))
        computed = []
        for library, order in ((ours, [0, 1, 2]), (ours, [2, 0, 1]), (theirs, [2, 0, 1])):
            with TokenCounter(tiny) as counter:
                output = library.generate([DOCUMENTS[number] for number in order], QUESTION, **ONE)
            computed.append(counter.tokens - 30 - 2 * len(QUESTION))
        assert computed == [120 + 3 * 8, 0, 120 + 3 * 8]
        assert store.lookup(kvc.namespace(tiny, salt="ours"), torch.cat([WHOLE, QUESTION])) == 38
        with pytest.raises(kvc.InputError, match="cached apart"):
            kvc.from_transformers(tiny, output[cache_argument(tiny)], output.sequences)
        whole = kvc.Documents(tiny, store, OPENING, salt="ours", recompute=1).generate(DOCUMENTS, QUESTION, **ONE)
    torch.testing.assert_close(whole.logits, tiny.generate(whole.sequences[:, :-1], **ONE).logits, atol=1e-3, rtol=0)


def test_a_document_is_stored_for_the_adapter_that_computed_it():
    lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model, ids = peft.get_peft_model(models.build(), lora).eval(), torch.cat([OPENING, DOCUMENTS[0]])
    with kvc.Store("memory://") as store:
        library = kvc.Documents(model, store, OPENING)
        with model.disable_adapter():
            bare = library.add(DOCUMENTS[0])
            store.flush()
            assert store.lookup(kvc.namespace(model), ids) == len(ids)
        assert store.lookup(kvc.namespace(model), ids) == 0
        assert rms_error(library.add(DOCUMENTS[0]), kvc.extract(model, ids)) < 1e-4 * rms_error(
            bare, kvc.extract(model, ids)
        )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("mixed windows", {}, "for all tokens"),
        ("full, no RoPE", {}, "without RoPE"),
        ("grouped", {"recompute": 20}, "share from 0 to 1"),
        ("grouped", {"opening": []}, "the opening has no tokens"),
    ],
)
def test_what_cannot_be_joined_is_refused(family, options, message):
    with kvc.Store("memory://") as store, pytest.raises(kvc.KVCompressError, match=message):
        kvc.Documents(built(family), store, **{"opening": OPENING} | options)


def test_threads_share_a_model_and_leave_it_as_it_was(tiny):
    before = tiny.config._attn_implementation
    with kvc.Store("memory://") as store, ThreadPoolExecutor(2) as threads:
        library = kvc.Documents(tiny, store, OPENING)
        first, *others = threads.map(lambda _: library.generate(DOCUMENTS, QUESTION, **ONE).logits, range(8))
    torch.testing.assert_close(others, [first] * 7, atol=1e-3, rtol=0)
    assert tiny.config._attn_implementation == before


def test_eval_joins_a_files_passages_for_each_question(tiny, tokenizer):
    passages = [{"title": name, "text": models.TEXT[at:]} for at, name in enumerate("ABC")]
    records = [{"ctxs": passages, "question": question, "answers": ["at dusk"]} for question in ("When?", "Who?")]
    specs = ["documents:recompute=0,1", "documents:recompute=1+int8"]
    rows = kvc.evaluate(tiny, tokenizer, records, specs).rows()
    _, apart, whole, coded = rows
    assert apart["kl"] > 100 * whole["kl"] and whole["kl"] < 1e-4 and coded["ratio"] > 2 * whole["ratio"]
    with pytest.raises(kvc.UsageError, match="only `eval --task qa`"):
        kvc.evaluate(tiny, tokenizer, Drift(tokenizer, models.TEXT * 3, context_tokens=40, max_new_tokens=2), specs)
