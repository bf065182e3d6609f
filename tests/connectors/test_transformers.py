import shutil

import pytest
import torch
import transformers
from support import models
from support.models import TokenCounter, random_ids

import kvcompress as kvc
from kvcompress.connectors.transformers.batch import continue_prompts, predict_answers
from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.forward import cache_argument, forward
from kvcompress.connectors.transformers.prompts import chat_turn, encode_prompt
from kvcompress.core.identity import checkpoint_samples, model_digest

GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


def plain_generate(model, ids, **options):
    return model.generate(ids[None], attention_mask=torch.ones_like(ids[None]), **GREEDY | options)


@pytest.mark.parametrize("cached", [1, 30, 39, 40])
def test_generation_from_a_cache_computes_only_the_rest(tiny, cached):
    ids = random_ids(40)
    cache = kvc.decompress(kvc.compress(kvc.extract(tiny, ids[:cached])))
    with TokenCounter(tiny) as counter:
        output = kvc.generate(tiny, ids, cache, **GREEDY)
    assert output.equal(plain_generate(tiny, ids))
    assert counter.tokens == 40 - min(cached, 39) + 7


def test_an_altered_cache_gives_other_tokens(tiny):
    ids = random_ids(40)
    cache = kvc.extract(tiny, ids)
    cache.layers[0].tensors["value"].neg_()
    assert not kvc.generate(tiny, ids, cache, **GREEDY).equal(plain_generate(tiny, ids))


def test_generation_leaves_the_cache_unchanged(tiny):
    cache = kvc.extract(tiny, random_ids(20))
    before = kvc.compress(cache)
    kvc.generate(tiny, random_ids(20), cache, cache_dtype=torch.float8_e4m3fn, **GREEDY)
    assert kvc.compress(cache) == before


def test_beams_work_on_a_restored_cache(tiny):
    ids, options = random_ids(20), {"num_beams": 3, "num_return_sequences": 2}
    assert kvc.generate(tiny, ids, kvc.extract(tiny, ids), **GREEDY | options).equal(
        plain_generate(tiny, ids, **options)
    )


def test_a_run_with_no_cache_is_rounded_like_one_from_a_cache(tiny):
    ids, dtype = random_ids(30), torch.float8_e4m3fn
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    restored = kvc.generate(tiny, ids, kvc.extract(tiny, ids[:-1], dtype=dtype), **options).logits[0]
    assert kvc.generate(tiny, ids, cache_dtype=dtype, **options).logits[0].equal(restored)
    assert not kvc.generate(tiny, ids, **options).logits[0].allclose(restored, atol=1e-3)


@pytest.mark.parametrize("length", [1, 2, 7, 8, 9, 30])
@pytest.mark.parametrize("more", [0, 5])
@torch.no_grad()
def test_restored_logits_match_around_a_sliding_window(length, more):
    model, ids = models.build("mistral", sliding_window=8), random_ids(length + more)
    past = kvc.inject(model, kvc.decompress(kvc.compress(kvc.extract(model, ids[:length]))), ids)
    restored = past.get_seq_length()
    assert restored == min(length, len(ids) - 1)
    torch.testing.assert_close(
        forward(model, ids[None, restored:], past)[0, 0], model(ids[None]).logits[0, -1], atol=1e-4, rtol=0
    )


def test_a_cache_from_generate_can_be_taken_and_stays_marked_lossy(tiny, tiny_profile):
    ids = random_ids(20)
    lossy = kvc.decompress(
        kvc.compress(kvc.extract(tiny, ids), "transform", profile=tiny_profile), profile=tiny_profile
    )
    for start, marked in ((None, False), (lossy, True)):
        output = kvc.generate(tiny, ids, start, return_dict_in_generate=True, **GREEDY)
        cache = kvc.from_transformers(tiny, output[cache_argument(tiny)], output.sequences)
        assert (cache.tokens, cache.layout.lossy) == (27, marked)


def test_a_model_in_training_mode_gives_its_true_cache():
    model, ids = models.build(attention_dropout=0.5), random_ids(20)
    expected = kvc.compress(kvc.extract(model, ids))
    assert kvc.compress(kvc.extract(model.train(), ids)) == expected
    assert all(module.training for module in model.modules())


def test_a_cache_from_another_model_or_shape_is_refused(tiny):
    ids = random_ids(10)
    with pytest.raises(kvc.MismatchError, match="from another model"):
        kvc.inject(tiny, kvc.extract(models.build(seed=1), ids), ids)
    for settings, message in (
        ({"num_key_value_heads": 4}, "layer 0 holds 4 heads of key 16 and value 16, where 2 heads"),
        ({"num_hidden_layers": 3}, "layer 3 holds nothing"),
    ):
        with pytest.raises(kvc.MismatchError, match=message):
            kvc.inject(tiny, kvc.KVCache(kvc.extract(models.build(**settings), ids).layers, ids), ids)


def test_a_prompt_that_does_not_begin_with_the_cache_is_refused(tiny):
    cache = kvc.extract(tiny, [5, 6, 7, 8, 9, 10])
    with pytest.raises(kvc.MismatchError, match="at position 2 of 6 it has id 99, where the cache has id 7"):
        kvc.generate(tiny, [5, 6, 99, 8, 9, 10, 11], cache)
    with pytest.raises(kvc.MismatchError, match="it ends after 2 of their 6"):
        kvc.generate(tiny, [5, 6], cache)
    with pytest.raises(kvc.MismatchError, match="starts at position 2"):
        kvc.generate(tiny, [7, 8, 9, 10, 11], cache.select(start=2))
    with pytest.raises(kvc.MismatchError, match="no token ids"):
        kvc.generate(tiny, [5, 6, 7, 8, 9, 10], kvc.KVCache(cache.layers))


def test_ids_outside_the_vocabulary_are_refused(tiny):
    message = "token id 258 at position 1 is outside the model's vocabulary of 258"
    with pytest.raises(kvc.InputError, match=message):
        kvc.extract(tiny, [3, 258])
    with pytest.raises(kvc.InputError, match=message):
        kvc.generate(tiny, [3, 258])
    with pytest.raises(kvc.InputError, match=message):
        kvc.inject(tiny, kvc.KVCache(kvc.extract(tiny, [3, 4]).layers, [3, 258]), [3, 4, 5])


def test_prompts_that_a_model_cannot_take_are_refused(tiny):
    with pytest.raises(kvc.InputError, match="empty"):
        kvc.extract(tiny, [])
    with pytest.raises(kvc.InputError, match="33 tokens do not fit the model's 32 positions"):
        kvc.extract(models.build("gpt2", max_position_embeddings=32), random_ids(33))
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    with pytest.raises(kvc.UnsupportedError, match="past 32 this model's dynamic RoPE"):
        kvc.extract(models.build(max_position_embeddings=32, rope_parameters=dynamic), random_ids(33))
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=20, d_model=8, num_layers=1, d_ff=8))
    with pytest.raises(kvc.UnsupportedError, match="encoder-decoder"):
        kvc.extract(t5, [1, 2])


def test_identity_is_the_same_for_copies_and_dtypes(tiny, tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path / "copy")
    tiny.save_pretrained(tmp_path / "wider", max_shard_size="100KB")
    others = [models.load(tmp_path / "copy"), models.load(tmp_path / "wider"), models.load(tiny_folder, torch.float16)]
    assert {kvc.identify(model).digest for model in others} == {kvc.identify(tiny).digest}


def test_identity_follows_the_config_and_the_weights_in_memory(tiny, tiny_folder):
    retuned = models.load(tiny_folder, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    trained = models.load(tiny_folder)
    trained.model.layers[2].mlp.up_proj.weight.data += 0.01
    assert len({kvc.identify(model).digest for model in (tiny, retuned, trained)}) == 3


def test_a_user_can_set_the_identity():
    first, second = models.build(seed=1), models.build(seed=2)
    kvc.set_identity(first, "ours-v1"), kvc.set_identity(second, "ours-v1")
    assert kvc.inject(second, kvc.extract(first, [3, 4]), [3, 4, 5]).get_seq_length() == 2


@pytest.mark.parametrize("model", [models.build(), models.build("mistral", sliding_window=8)], ids=["full", "sliding"])
@torch.no_grad()
def test_a_batch_of_continuations_equals_each_alone(model):
    context, prompts = random_ids(20), [random_ids(length, length).tolist() for length in (3, 9, 1, 5)]
    cache, alone = kvc.extract(model, context), []
    for prompt in prompts:
        output = plain_generate(model, torch.tensor([*context, *prompt]), min_new_tokens=0, eos_token_id=None)
        alone.append(output[0, 20 + len(prompt) :].tolist())
    stop = alone[0][3]
    together = continue_prompts(
        model, to_transformers(model, [cache] * 4), prompts, [8] * 4, lambda x: x.argmax(-1), {stop}
    )
    assert together == [reply[: reply.index(stop)] if stop in reply else reply for reply in alone]

    predicted = predict_answers(model, to_transformers(model, [cache] * 4), prompts, alone)
    for prompt, answer, found in zip(prompts, alone, predicted, strict=True):
        expected = model(torch.tensor([[*context, *prompt, *answer[:-1]]])).logits[0, -8:].log_softmax(-1)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def test_a_start_token_is_added_once():
    tokenizer = models.byte_tokenizer(add_bos_token=True)
    assert [encode_prompt(tokenizer, text).count(0) for text in ("hi", "<s>hi")] == [1, 1]
    assert 0 not in encode_prompt(models.byte_tokenizer(), "hi")


def test_a_template_without_a_system_role_gets_the_instruction_in_the_message():
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
        "[{{ m.content }}]{% endfor %}A:"
    )
    assert chat_turn(models.byte_tokenizer(chat_template=template), "Be brief.") == ("[Be brief.\n\n", "]A:")


def test_fused_experts_keep_their_checkpoints_identity_until_they_change(tmp_path):
    models.build("mixtral", num_local_experts=4).save_pretrained(tmp_path)
    model, stored = models.load(tmp_path), checkpoint_samples(tmp_path)
    experts = model.model.layers[1].mlp.experts.down_proj
    assert experts.ndim == 3 and all(len(sample.shape) < 3 for sample in stored.values())
    assert kvc.identify(model).digest == model_digest(model.config.to_dict(), stored)
    experts.data[:2] = experts.data[:2].flip(0)
    assert kvc.identify(model).digest != model_digest(model.config.to_dict(), stored)
