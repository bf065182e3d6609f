import functools

import pytest
import torch
import transformers
from support import models
from support.families import FAMILIES, WINDOW, family
from support.models import TEXT, TokenCounter, random_ids

import kvcompress as kvc
from kvcompress.connectors.transformers.forward import forward
from kvcompress.connectors.transformers.placement import placement_of

LOGITS = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
every_family = pytest.mark.parametrize("name", FAMILIES)


@torch.no_grad()
def plain_logits(model, ids):
    return model(ids[None], use_cache=False).logits[0, -1]


@functools.cache
def profile_of(name):
    return kvc.calibrate(family(name), models.byte_tokenizer(), TEXT * 9, samples=3, sample_tokens=96, group_layers=2)


def assert_close(found, expected, tolerance=1e-4):
    assert (found - expected).norm() <= tolerance * (expected - expected.mean()).norm()


@pytest.mark.parametrize("way", ["file", "store"])
@pytest.mark.parametrize("codec", ["lossless", "transform"])
@every_family
def test_restored_logits_equal_a_plain_prefills(name, codec, way, tmp_path):
    model, ids, profile = family(name), random_ids(340), None
    if codec == "transform":
        profile = profile_of(name)
        assert profile.info.calibration.gradients
        codec = f"transform:step={profile.info.curve[0].step / 300}"
    cache = kvc.extract(model, ids[:300], piece_tokens=70)
    assert cache.tokens == 300 - placement_of(model).has_state

    with kvc.Store(tmp_path / "store", codec, profile=profile) as store:
        if way == "file":
            kvc.save(cache, tmp_path / "a.kvc", codec, profile=profile)
            source = {"cache": kvc.load(tmp_path / "a.kvc", profile=profile)}
        else:
            store.put(cache)
            source = {"store": store}
        for length in (300, 340):
            with TokenCounter(model) as counter:
                logits = kvc.generate(model, ids[:length], max_new_tokens=1, **source, **LOGITS).logits[0][0]
            assert counter.tokens <= length - 299
            assert_close(logits, plain_logits(model, ids[:length]), 1e-4 if profile is None else 0.03)


@pytest.mark.parametrize(
    "length", [1, 2, WINDOW - 1, WINDOW, WINDOW + 1, WINDOW + 2, 256 + WINDOW, 257 + WINDOW, 258 + WINDOW]
)
@pytest.mark.parametrize("name", ["sliding", "mixed windows", "chunked", "linear attention"])
def test_a_store_hits_on_either_side_of_a_window(name, length):
    model, ids = family(name), random_ids(length)
    with kvc.Store("memory://") as store:
        kvc.generate(model, ids, store=store, max_new_tokens=3, **LOGITS)
        with TokenCounter(model) as counter:
            logits = kvc.generate(model, ids, store=store, max_new_tokens=1, **LOGITS).logits[0][0]
    assert counter.tokens == 1
    assert_close(logits, plain_logits(model, ids))


@every_family
def test_a_chat_restores_each_turn_with_its_reply(name):
    model, ids = family(name), random_ids(0)
    with kvc.Store("memory://") as store:
        placement_of(model)
        for turn in range(4):
            ids = torch.cat([ids, random_ids(90, turn)])
            with TokenCounter(model) as counter:
                output = kvc.generate(model, ids, store=store, max_new_tokens=4, **LOGITS)
            assert counter.tokens == 90 + 3 + bool(turn)
            assert_close(output.logits[0][0], plain_logits(model, ids))
            ids = output.sequences[0]


@every_family
def test_a_padded_batch_with_different_hits_equals_each_prompt_alone(name):
    model, prompts = family(name), [random_ids(length, length) for length in (300, 40, 1, 290)]
    ids = torch.stack([torch.nn.functional.pad(prompt, (303 - len(prompt), 0), value=1) for prompt in prompts])
    with kvc.Store("memory://") as store:
        store.put(kvc.extract(model, prompts[0][:281]))
        store.put(kvc.extract(model, prompts[1]))
        for most_computed in (20 + 289, 0):
            with TokenCounter(model) as counter:
                output = kvc.generate(model, ids, attention_mask=ids != 1, store=store, max_new_tokens=2, **LOGITS)
            assert counter.tokens <= most_computed + 2 * len(prompts)
            for row, prompt in enumerate(prompts):
                assert_close(output.logits[0][row], plain_logits(model, prompt))
                assert_close(
                    output.logits[1][row], plain_logits(model, torch.cat([prompt, output.sequences[row, 303:304]]))
                )


@pytest.mark.parametrize("length", [10, WINDOW, WINDOW + 1, 60])
@pytest.mark.parametrize("name", ["grouped", "mixed windows", "latent", "shared", "linear attention"])
@torch.no_grad()
def test_a_static_cache_is_filled_and_read(name, length):
    model, ids = family(name), random_ids(length + 3)
    past = kvc.inject(model, kvc.extract(model, ids[:length]), ids, into=transformers.StaticCache(model.config, 80))
    done = int(past.get_seq_length())
    assert done >= length - 1
    for position in range(done, len(ids)):
        logits = forward(model, ids[None, position : position + 1], past)[0, 0]
    assert_close(logits, plain_logits(model, ids))
    longer = torch.cat([ids, random_ids(2)])
    again = kvc.generate(
        model,
        longer,
        kvc.from_transformers(model, past, ids),
        max_new_tokens=2,
        cache_implementation="static",
        **LOGITS,
    )
    assert_close(again.logits[0][0], plain_logits(model, longer))


def test_state_is_restored_only_at_the_lengths_where_it_was_saved():
    model, ids = family("linear attention"), random_ids(900)
    space = kvc.namespace(model)
    with kvc.Store("memory://") as store:
        for length in (41, 801):
            store.put(kvc.extract(model, ids[:length]))
        store.flush()
        assert [store.lookup(space, ids[:length]) for length in (39, 40, 799, 800, 900)] == [0, 40, 40, 800, 800]
    with pytest.raises(kvc.MismatchError, match="recurrent state was not saved at position 39"):
        kvc.inject(model, kvc.extract(model, ids[:41]), ids[:40])


def test_a_window_keeps_a_bounded_number_of_tokens():
    cache = kvc.extract(family("mixed windows"), random_ids(1500), piece_tokens=100)
    assert [layer.tokens for layer in cache.layout.layers.values()] == [1500 - 1280, 1500] * 2


def test_a_model_that_cannot_go_on_from_its_cache_is_refused():
    model = models.build(*FAMILIES["convolution"][:1], **FAMILIES["convolution"][1])
    calls = []
    # State that lives outside the cache object.
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: calls.append(0) or output + len(calls))
    with pytest.raises(kvc.UnsupportedError, match="gives other logits when it goes on"):
        kvc.extract(model, random_ids(9))


def test_caches_of_unknown_classes_are_refused():
    own = models.build("minimax", num_local_experts=2, head_dim=16)
    with pytest.raises(kvc.UnsupportedError, match=r"cache class of its own|which is not supported"):
        kvc.extract(own, random_ids(9))

    class Compressing(transformers.cache_utils.DynamicLayer):
        pass

    past = transformers.Cache(layer_class_to_replicate=Compressing)
    forward(family("grouped"), random_ids(5)[None], past)
    with pytest.raises(kvc.UnsupportedError, match="layer 0 keeps its cache in a Compressing"):
        kvc.from_transformers(family("grouped"), past, random_ids(5))
    with pytest.raises(kvc.UnsupportedError, match="not quantized"):
        kvc.generate(family("grouped"), random_ids(5), cache_implementation="quantized")
