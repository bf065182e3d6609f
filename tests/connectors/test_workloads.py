"""The prompts that applications really send: a shared system prompt, and chats."""

import pytest
import torch
from support import models
from support.models import TokenCounter, random_ids

import kvcompress as kvc

GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
END = torch.tensor([1])
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{% endif %}"
)


def windowed():
    return models.build(
        "gemma3_text", sliding_window=128, layer_types=["sliding_attention", "full_attention"] * 2, head_dim=16
    )


def hybrid():
    return models.build("lfm2", layer_types=["conv", "full_attention"] * 2)


def restored(model, ids, **options):
    """By the model's own count. The reply must be that of a plain call."""
    expected = model.generate(ids[None], attention_mask=torch.ones_like(ids[None]), **GREEDY)
    kvc.namespace(model)  # so that probing the model is not counted
    with TokenCounter(model) as counter:
        assert kvc.generate(model, ids, **options, **GREEDY).equal(expected)
    return len(ids) - (counter.tokens - 2)


def questions_behind(shared):
    return [torch.cat([shared, random_ids(150, number + 1)]) for number in range(3)]


def test_questions_behind_a_short_system_prompt_hit_from_the_second_on(tiny):
    with kvc.Store("memory://") as store:
        assert [restored(tiny, ids, store=store) for ids in questions_behind(random_ids(182))] == [0, 160, 160]


@pytest.mark.parametrize(("build", "reason"), [(windowed, "no_window"), (hybrid, "no_state")])
def test_windows_and_state_are_saved_where_a_prompt_was_seen_to_diverge(build, reason):
    model = build()
    with kvc.Store("memory://") as store:
        assert [restored(model, ids, store=store) for ids in questions_behind(random_ids(620))] == [0, 0, 608]
        assert store.stats().misses == {"new": 1, reason: 1, "new_ending": 1}


@pytest.mark.parametrize(("build", "ends"), [(windowed, (608, 608)), (hybrid, (621, 600))])
def test_they_are_saved_after_a_system_message_and_at_an_interval(build, ends):
    model = build()
    for shared, options, end in zip(
        (torch.cat([random_ids(620), END]), random_ids(620)), ({}, {"save_every": 200}), ends, strict=True
    ):
        with kvc.Store("memory://") as store:
            first, second, _ = questions_behind(shared)
            assert restored(model, first, store=store, **options) == 0
            assert restored(model, second, store=store, **options) >= end
            assert not store.stats().failed_writes


def test_a_start_token_with_the_ends_id_is_not_the_first_messages_end():
    model, system = hybrid(), torch.cat([END, random_ids(100), END])
    with kvc.Store("memory://") as store:
        chats = (torch.cat([ids, END, random_ids(3)]) for ids in questions_behind(system))
        assert [restored(model, ids, store=store) for ids in chats] == [0, 102, 102]


def test_a_model_with_only_windows_is_told_of_the_interval():
    model = models.build("mistral", sliding_window=128, num_hidden_layers=2)
    first, second = (torch.cat([random_ids(300), random_ids(400, seed)]) for seed in (1, 2))
    for save_every, tokens, misses in ((None, 0, {"new_window": 2}), (300, 300, {"new_window": 1, "new_ending": 1})):
        with kvc.Store("memory://") as store:
            assert [restored(model, ids, store=store, save_every=save_every) for ids in (first, second)] == [0, tokens]
            assert store.stats().misses == misses


@pytest.mark.parametrize("build", [windowed, hybrid])
def test_a_cache_that_cannot_be_cut_back_to_where_the_prompt_diverges_is_left_out(build, caplog):
    model, ids = build(), random_ids(385)
    assert restored(model, torch.cat([ids[:-20], random_ids(30, 1)]), cache=kvc.extract(model, ids)) == 0
    assert "differs from it after 365 tokens" in caplog.text


@pytest.mark.parametrize("codec", ["lossless", "int8"])
def test_a_hybrids_chat_hits_though_its_template_drops_the_thinking(codec):
    model, tokenizer, messages = hybrid(), models.byte_tokenizer(chat_template=TEMPLATE), []
    with kvc.Store("memory://", codec) as store:
        shared = 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"Question {turn}. {models.TEXT}"})
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            before = store.stats().hit_tokens
            output = kvc.generate(model, inputs, store=store, **GREEDY)
            assert codec != "lossless" or output.equal(model.generate(**inputs, **GREEDY))
            assert store.stats().hit_tokens - before == shared
            shared = inputs["input_ids"].shape[1] - len("<assistant><think>")
            messages.append({"role": "assistant", "content": "An answer."})


def test_extract_takes_a_chat_and_its_cache_is_used_as_far_as_it_agrees(tiny):
    tokenizer = models.byte_tokenizer(chat_template=TEMPLATE)
    first, second = (tokenizer.apply_chat_template([{"role": "user", "content": models.TEXT + more}]) for more in "ab")
    cache, ids = kvc.extract(tiny, first), torch.tensor(second["input_ids"])
    assert restored(tiny, ids, cache=cache) == len(ids) - 2
    assert kvc.inject(tiny, cache, second).get_seq_length() == len(ids) - 2
    with pytest.raises(kvc.InputError, match="tokenize=False"):
        kvc.generate(tiny, tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False))
