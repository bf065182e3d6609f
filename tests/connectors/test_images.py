"""Vision-language models: an image is part of the key, and a hit skips the vision tower for it."""

import copy
from functools import cache

import pytest
import torch
import transformers
from support import models

import kvcompress as kvc
from kvcompress.connectors.transformers.forward import cache_argument

IMAGE, BEFORE, AFTER = 257, 256, 255
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
WITH_LOGITS = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
KINDS = ["llava", "qwen2_vl", "gemma3", "idefics3"]
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SQUARE = VISION | {"image_size": 24, "patch_size": 4, "initializer_range": 0.3}


@cache
def build(kind):
    """An image has 36 tokens in each."""
    text, tokens = dict(models._SMALL), {"image_token_id": IMAGE}
    if kind == "llava":
        vision = transformers.CLIPVisionConfig(**SQUARE)
        config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
    elif kind == "qwen2_vl":  # counts positions along three axes
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
        vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
        config = transformers.Qwen2VLConfig(
            text_config=text, vision_config=vision, vision_start_token_id=BEFORE, **tokens
        )
    elif kind == "gemma3":  # an image's tokens all see each other
        text |= {"head_dim": 16, "sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 2}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=SQUARE, image_token_index=IMAGE, mm_tokens_per_image=36
        )
    else:  # has one row of tiles for each prompt
        config = transformers.Idefics3Config(text_config=text, vision_config=SQUARE, scale_factor=1, **tokens)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    if kind == "gemma3":
        model.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    return model


def inputs_for(kind, images, ending=0):
    """As a processor gives them. `images` are seeds, and each follows a text of its own."""
    image = torch.tensor([BEFORE, *[IMAGE] * 36, AFTER])
    texts = [models.random_ids(20, number) % 250 + 2 for number in (*range(len(images)), 100 + ending)]
    ids = torch.cat([part for text in texts for part in (text, image)][:-1])[None]
    shape = (144, 24) if kind == "qwen2_vl" else (1, 3, 24, 24)
    pixels = torch.cat([torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed in images])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pixel_values": pixels}
    if kind == "qwen2_vl":
        grids = torch.tensor([[1, 12, 12]] * len(images))
        inputs |= {"image_grid_thw": grids, "mm_token_type_ids": ids.eq(IMAGE).int()}
    if kind == "gemma3":
        inputs["token_type_ids"] = ids.eq(IMAGE).long()
    return inputs | ({"pixel_values": pixels[None]} if kind == "idefics3" else {})


def images_computed(model, inputs, **source):
    """The logits must be those of a plain call."""
    tower = next(module for name, module in model.named_modules() if name.endswith(("patch_embedding", "patch_embed")))
    model.model.rope_deltas = None
    expected, seen = model.generate(**inputs, **WITH_LOGITS), []
    with tower.register_forward_hook(lambda _, given, __: seen.append(given[0].numel())):
        found = kvc.generate(model, inputs, **source, **WITH_LOGITS)
    torch.testing.assert_close(found.logits, expected.logits, atol=2e-4, rtol=0)
    return sum(seen) // (144 * 24 if "image_grid_thw" in inputs else 3 * 24 * 24)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_images_after_what_is_shared_are_computed(kind):
    requests = [([1], 0), ([1], 1), ([2], 0), ([1, 3], 0), ([1, 3], 1), ([3, 1], 0), ([1, 2], 0)]
    with kvc.Store("memory://") as store:
        computed = [images_computed(build(kind), inputs_for(kind, *request), store=store) for request in requests]
    assert computed == [1, 0, 1, 1, 0, 2, 1] if kind != "idefics3" else computed[:3] + computed[4:6] == [1, 0, 1, 0, 2]


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_serves_its_own_image_and_no_other(kind):
    model = build(kind)
    cache = kvc.decompress(kvc.compress(kvc.extract(model, inputs_for(kind, [1]))))
    assert images_computed(model, inputs_for(kind, [1], ending=1), cache=cache) == 0
    with pytest.raises(kvc.MismatchError, match="position 21 of 78 it has an image, where the cache has another"):
        kvc.generate(model, inputs_for(kind, [2]), cache, **GREEDY)


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_goes_on_from_the_cache_object_as_after_its_own_generate(kind):
    model, inputs, logits = build(kind), inputs_for(kind, [1]), []
    for first_turn in (
        lambda: model.generate(**inputs, **WITH_LOGITS),
        lambda: kvc.generate(model, inputs, **WITH_LOGITS),
    ):
        model.model.rope_deltas = None
        output = first_turn()
        ids = torch.cat([output.sequences, torch.tensor([[5, 6, 7]])], 1)
        past = {cache_argument(model): output[cache_argument(model)]}
        logits.append(model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **past, **WITH_LOGITS).logits)
    torch.testing.assert_close(*logits, atol=2e-4, rtol=0)


def test_a_cache_object_with_an_image_is_never_stored_under_its_placeholders():
    model, inputs = build("llava"), inputs_for("llava", [1])
    output = model.generate(**inputs, **WITH_LOGITS)
    past = output[cache_argument(model)]
    for given in (None, {"input_ids": inputs["input_ids"]}):
        with pytest.raises(kvc.InputError, match="give inputs="):
            kvc.from_transformers(model, past, output.sequences, inputs=given)
    with kvc.Store("memory://") as store:
        store.put(kvc.from_transformers(model, past, output.sequences, inputs=inputs))
        assert store.get(kvc.namespace(model), inputs["input_ids"]).tokens == 0
        assert [images_computed(model, inputs_for("llava", [seed]), store=store) for seed in (2, 1)] == [1, 0]


def test_images_that_touch_are_one_and_a_batch_of_them_bypasses_the_store():
    model, inputs = build("llava"), inputs_for("llava", [1, 2])
    ids = torch.cat([inputs["input_ids"][:, :57], inputs["input_ids"][:, 79:]], 1)
    inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    batch = {name: torch.cat([tensor, tensor]) for name, tensor in inputs.items()}
    with kvc.Store("memory://") as store:
        assert [images_computed(model, given, store=store) for given in (inputs, inputs, batch)] == [2, 0, 4]
        assert store.stats().misses == {"new": 1, "bypassed": 1}
    with pytest.raises(kvc.UnsupportedError, match="a prompt with pixel_values_videos"):
        kvc.extract(model, inputs | {"pixel_values_videos": inputs["pixel_values"]})


def test_an_image_that_is_marked_or_encoded_otherwise_is_another():
    model, inputs = build("gemma3"), inputs_for("gemma3", [1])
    unmarked = {name: value for name, value in inputs.items() if name != "token_type_ids"}
    assert not kvc.extract(model, inputs).token_ids.equal(kvc.extract(model, unmarked).token_ids)
    model, inputs = build("llava"), inputs_for("llava", [1])
    other = copy.deepcopy(model)
    other.config.vision_feature_layer = -1
    assert not kvc.extract(model, inputs).token_ids.equal(kvc.extract(other, inputs).token_ids)


def test_images_with_options_that_a_restored_cache_lacks_go_to_the_model():
    model, inputs = build("llava"), inputs_for("llava", [1])
    inputs["attention_mask"][0, -1] = 0
    with kvc.Store("memory://") as store:
        assert images_computed(model, inputs, store=store) == 1 and store.stats().misses == {"bypassed": 1}


def test_a_model_whose_placeholders_are_unknown_must_be_told_that_a_prompt_is_text():
    model, ids = models.build(), models.random_ids(9)[None]
    model.config.vision_config = transformers.CLIPVisionConfig()
    past = model(ids)[cache_argument(model)]
    with pytest.raises(kvc.InputError, match="give inputs="):
        kvc.from_transformers(model, past, ids)
    assert kvc.from_transformers(model, past, ids, inputs={"input_ids": ids}).tokens == 9
    model.config.vision_config.image_token_id = IMAGE + 1
    assert kvc.from_transformers(model, past, ids).tokens == 9
