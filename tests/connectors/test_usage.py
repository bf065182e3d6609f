"""What people really pass to `generate`, and what they do to a model between calls."""

import copy

import peft
import pytest
import torch
import transformers
from support import models
from support.families import FAMILIES
from support.models import TEXT, TokenCounter, random_ids
from transformers import DynamicCache

import kvcompress as kvc
from kvcompress.connectors.transformers.caches import to_transformers
from kvcompress.connectors.transformers.forward import cache_argument
from kvcompress.connectors.transformers.placement import placement_of

IDS = random_ids(40)
GREEDY = {"max_new_tokens": 6, "do_sample": False}


@pytest.fixture
def store():
    with kvc.Store("memory://") as opened:
        yield opened


def plain(model, ids=IDS, **options):
    return model.generate(input_ids=ids[None], attention_mask=torch.ones_like(ids[None]), **GREEDY | options)


def restored(model, store, ids=IDS, **options):
    """How many tokens a call restores. Its output must be that of a plain one."""
    before = store.stats().hit_tokens
    assert kvc.generate(model, ids, store=store, **GREEDY | options).equal(plain(model, ids, **options))
    return store.stats().hit_tokens - before


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"repetition_penalty": 1.5},
        {"max_new_tokens": 1},
    ],
)
def test_decoding_options_give_their_usual_result(tiny, store, options):
    assert [restored(tiny, store, **options) for _ in range(2)] == [0, 39]
    # Whatever was saved of the replies must be right too.
    reply = plain(tiny, **options)[0]
    hit = store.get(kvc.namespace(tiny), reply)
    torch.testing.assert_close(
        list(hit.parts()), list(kvc.extract(tiny, reply[: hit.tokens]).parts()), atol=1e-4, rtol=0
    )


def test_sampling_draws_the_same_tokens_from_a_hit(tiny, store):
    options, outputs = {"do_sample": True, "num_return_sequences": 3, "max_new_tokens": 6}, []
    for call in (plain, *[lambda model, **given: kvc.generate(model, IDS, store=store, **given)] * 2):
        torch.manual_seed(0)
        outputs.append(call(tiny, **options).tolist())
    assert outputs[0] == outputs[1] == outputs[2] and store.stats().hit_tokens == 39


def test_a_streamer_sees_the_prompt_and_each_token(tiny, store, tokenizer):
    restored(tiny, store)
    streamer = transformers.TextIteratorStreamer(tokenizer, skip_prompt=True)
    output = kvc.generate(tiny, IDS, store=store, streamer=streamer, **GREEDY)
    assert "".join(streamer) == tokenizer.decode(output[0, 40:])


def test_a_tokenizers_batch_is_taken_as_it_is(tiny, store):
    tokenizer = models.byte_tokenizer(pad_token="</s>", padding_side="left")
    batch = tokenizer([TEXT, TEXT[:20]], return_tensors="pt", padding=True)
    for _ in range(2):
        assert kvc.generate(tiny, **batch, store=store, **GREEDY).equal(tiny.generate(**batch, **GREEDY))
    assert store.stats().hit_tokens == len(TEXT) + 20 - 2
    with pytest.raises(kvc.InputError, match="padded on the left"):
        kvc.generate(tiny, batch.input_ids.flip(1), attention_mask=batch.attention_mask.flip(1))

    output = tiny.generate(**batch, **GREEDY, return_dict_in_generate=True)
    row = kvc.from_transformers(tiny, output[cache_argument(tiny)], output.sequences, batch.attention_mask, row=1)
    assert row.tokens == 25
    torch.testing.assert_close(list(row.parts()), list(kvc.extract(tiny, row.token_ids).parts()), atol=1e-4, rtol=0)


def test_embeddings_bypass_the_store(tiny, store):
    restored(tiny, store)
    embeddings = tiny.get_input_embeddings()(IDS[None]).detach() * 2
    output = kvc.generate(tiny, IDS[None], inputs_embeds=embeddings, store=store, **GREEDY)
    assert output.equal(tiny.generate(IDS[None], inputs_embeds=embeddings, **GREEDY)) and store.stats().requests == 1
    with pytest.raises(kvc.UnsupportedError, match="used with inputs_embeds"):
        kvc.generate(tiny, IDS, kvc.extract(tiny, IDS), inputs_embeds=embeddings)


def test_assisted_decoding_bypasses_the_store(tiny, store):
    restored(tiny, store)
    for options in ({"prompt_lookup_num_tokens": 3}, {"assistant_model": models.build(seed=3)}):
        assert restored(tiny, store, **options) == 0
    with pytest.raises(kvc.UnsupportedError, match="assisted generation"):
        kvc.generate(
            tiny,
            IDS,
            kvc.extract(tiny, IDS),
            generation_config=transformers.GenerationConfig(prompt_lookup_num_tokens=3),
        )


def test_an_earlier_image_does_not_shift_a_later_texts_positions(store):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = {name: getattr(models.build().config, name) for name in models._SMALL} | {"rope_parameters": rope}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2}
    model = transformers.Qwen2VLForConditionalGeneration(
        transformers.Qwen2VLConfig(text_config=text, vision_config=vision)
    )
    expected = kvc.generate(model, IDS, store=store, **GREEDY)
    for source in ({"store": store}, {"cache": kvc.extract(model, IDS)}):
        model.model.rope_deltas = torch.tensor([[-9]])  # as an image leaves it
        assert kvc.generate(model, IDS, **source, **GREEDY).equal(expected)


def test_a_batchs_cache_that_is_not_its_rows_own_is_refused(tiny):
    ids, past = torch.stack([IDS, IDS]), transformers.DynamicCache(config=tiny.config)
    mask = (torch.arange(40) >= torch.tensor([[0], [1]])).long()
    tiny(ids, attention_mask=mask, **{cache_argument(tiny): past})
    with pytest.raises(kvc.InputError, match="not at position 0"):
        kvc.from_transformers(tiny, past, ids, mask, row=1)
    output = plain(tiny, num_beams=3, return_dict_in_generate=True)
    with pytest.raises(kvc.InputError, match="beam search"):
        kvc.from_transformers(tiny, output[cache_argument(tiny)], output.sequences, row=0)


def test_hidden_states_cover_the_whole_prompt(tiny, store):
    output = kvc.generate(tiny, IDS, store=store, output_hidden_states=True, return_dict_in_generate=True, **GREEDY)
    assert output.hidden_states[0][0].shape[1] == 40


def test_without_a_store_a_window_stays_bounded_while_decoding():
    model = models.build("mistral", sliding_window=8)
    output = kvc.generate(model, IDS, max_new_tokens=30, eos_token_id=None, return_dict_in_generate=True)
    assert output[cache_argument(model)].layers[0].keys.shape[2] == 7


def test_a_cache_object_that_does_not_fit_is_refused(tiny):
    misplaced = transformers.StaticCache(tiny.config, 64)
    misplaced.early_initialization(1, 2, 16, torch.float32, torch.device("meta"))
    for into, message in (
        (transformers.DynamicCache(), "has 0 layers"),
        (transformers.StaticCache(tiny.config, 30), "do not fit"),
        (kvc.inject(tiny, kvc.extract(tiny, IDS), IDS), "not empty"),
        (misplaced, "layer 0 .* on meta, but the model needs .* on cpu"),
    ):
        with pytest.raises(kvc.InputError, match=message):
            kvc.inject(tiny, kvc.extract(tiny, IDS), IDS, into=into)


def test_replies_are_not_saved_once_a_batch_passes_a_dynamic_ropes_length(store):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, mask = (
        models.build(max_position_embeddings=42, rope_parameters=rope),
        torch.arange(40) >= torch.tensor([[0], [30]]),
    )
    output = kvc.generate(model, torch.stack([IDS, IDS]), attention_mask=mask, store=store, eos_token_id=None, **GREEDY)
    assert store.get(kvc.namespace(model), output[1, 30:]).tokens == 10


def test_a_bidirectional_model_is_refused():
    with pytest.raises(kvc.UnsupportedError, match="attends to later tokens"):
        kvc.extract(models.build("gemma3_text", head_dim=16, use_bidirectional_attention=True), IDS)


def lora(seed, **options):
    torch.manual_seed(seed)
    return peft.LoraConfig(
        r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM", **options
    )


def test_each_adapter_has_its_own_entries(tiny, tiny_folder, store):
    assert restored(tiny, store) == 0
    model = peft.get_peft_model(models.load(tiny_folder), lora(1)).eval()
    assert [restored(model, store) for _ in range(2)] == [0, 39]
    model.add_adapter("second", lora(2))
    assert restored(model, store) == 39
    model.set_adapter("second")
    assert [restored(model.eval(), store) for _ in range(2)] == [0, 39]
    with model.disable_adapter():
        assert kvc.identify(model).digest == kvc.identify(tiny).digest and restored(model, store) == 39
    layer = model.base_model.model.model.layers[1].self_attn.v_proj
    layer.scaling["second"] *= 2
    assert restored(model, store) == 0
    layer.lora_B["second"].weight.data[3, 1] += 1
    assert restored(model, store) == 0
    assert restored(model.merge_and_unload(), store) == 0


def test_an_adapter_that_transformers_loaded_counts_too(tiny, tiny_folder):
    model = models.load(tiny_folder)
    model.add_adapter(lora(1))
    with pytest.raises(kvc.MismatchError, match="another model"):
        kvc.inject(model, kvc.extract(tiny, IDS), IDS)
    prompted = peft.get_peft_model(
        models.load(tiny_folder), peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    )
    with pytest.raises(kvc.UnsupportedError, match="virtual tokens"):
        kvc.identify(prompted)


def test_one_weight_changed_in_memory_is_a_miss(tiny_folder, store):
    model = models.load(tiny_folder)
    assert [restored(model, store) for _ in range(2)] == [0, 39]
    for _ in range(2):
        with torch.no_grad():
            model.model.layers[0].self_attn.v_proj.weight[2, 7] += 0.5  # between the samples
        assert [restored(model, store) for _ in range(2)] == [0, 39]


def test_a_replaced_weight_is_a_miss(tiny_folder, store):
    model = models.load(tiny_folder)
    assert restored(model, store) == 0
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    weights["model.layers.0.self_attn.v_proj.weight"].data[2, 7] += 0.5
    model.load_state_dict(weights, assign=True)
    assert restored(model, store) == 0


def test_a_coarser_cache_never_passes_for_an_exact_one(tiny, store):
    coarse = kvc.extract(tiny, IDS, dtype=torch.float8_e4m3fn)
    kvc.generate(tiny, IDS, coarse, store=store, **GREEDY)
    assert restored(tiny, store) == 0
    assert kvc.from_transformers(tiny, kvc.inject(tiny, coarse, IDS), IDS).layout.lossy


def test_a_cache_known_only_by_shape_never_enters_the_store(tiny, store):
    foreign = kvc.KVCache(kvc.extract(models.build(seed=5), IDS[:30]).layers, IDS[:30])
    kvc.generate(tiny, IDS, foreign, store=store, **GREEDY)
    assert restored(tiny, store) == 0


@pytest.mark.parametrize(
    "options", [{}, {"cache_dtype": torch.float32}, {"do_sample": True, "num_return_sequences": 2}]
)
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float32])
def test_what_is_generated_on_rounded_values_stays_marked(tiny, dtype, options):
    cache = kvc.extract(tiny, IDS[:30], dtype=dtype)
    output = kvc.generate(tiny, IDS, cache, max_new_tokens=2, return_dict_in_generate=True, **options)
    taken = kvc.from_transformers(tiny, output.past_key_values, output.sequences, row=0)
    assert taken.layout.lossy == (dtype != torch.float32)


@pytest.mark.parametrize("cached", [30, len(IDS) - 1])
def test_a_narrower_cache_acts_as_its_widened_copy_and_is_left_unchanged(tiny, cached):
    cache = kvc.extract(tiny, IDS[:cached], dtype=torch.bfloat16)
    before, options = cache.copy(), {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True}
    narrow, wide = (kvc.generate(tiny, IDS, given, **options) for given in (cache, cache.to_dtype(torch.float32)))
    assert all(map(torch.equal, narrow.logits, wide.logits)) and all(map(torch.equal, cache.parts(), before.parts()))
    assert narrow.past_key_values.layers[0].keys.dtype == torch.float32


def test_what_is_computed_on_a_lossy_hit_stays_from_exact_readers(tiny, tiny_profile, tmp_path):
    longer = torch.cat([IDS, random_ids(600, 1)])
    with kvc.Store(tmp_path, "transform", profile=tiny_profile) as lossy:
        kvc.generate(tiny, IDS, store=lossy, **GREEDY)
    with kvc.Store([tmp_path, "memory://?codec=transform"], profile=tiny_profile) as mixed:
        kvc.generate(tiny, longer, store=mixed, **GREEDY)
        assert mixed.stats().hit_tokens == 40 and mixed.get(kvc.namespace(tiny), longer).tokens == 640
    with kvc.Store(tmp_path) as exact:
        exact.put(kvc.extract(tiny, longer[:256]))
        assert restored(tiny, exact, longer) == 256


@pytest.mark.filterwarnings("ignore")
def test_quantised_weights_work_and_calibrate_without_gradients(tiny, tokenizer, store, caplog):
    model = torch.ao.quantization.quantize_dynamic(copy.deepcopy(tiny), {torch.nn.Linear})
    other = torch.ao.quantization.quantize_dynamic(copy.deepcopy(tiny), {"model.layers.0.mlp"})
    assert len({kvc.identify(each).digest for each in (tiny, model, other)}) == 3
    outputs = [kvc.generate(model, IDS, store=store, **GREEDY) for _ in range(2)]
    assert outputs[0].equal(outputs[1]) and store.stats().hit_tokens == 39

    profile = kvc.calibrate(model, tokenizer, TEXT * 9, samples=3, sample_tokens=64)
    assert not profile.info.calibration.gradients and caplog.text.count("without gradients") == 1
    assert kvc.decompress(kvc.compress(kvc.extract(model, IDS), "transform", profile=profile)).tokens == 40


def test_a_long_prompt_is_prefilled_in_pieces(tiny):
    ids = random_ids(700)
    whole = kvc.extract(tiny, ids)
    with TokenCounter(tiny) as counter:
        pieces = kvc.extract(tiny, ids, piece_tokens=256)
    assert counter.calls == [256, 256, 188]
    torch.testing.assert_close(list(pieces.parts()), list(whole.parts()), atol=1e-4, rtol=0)


def split_model(folder, second, tmp_path, first="cpu"):
    layers = {f"model.layers.{index}": first if index < 2 else second for index in range(4)}
    rest = dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"), first)
    return models.load(folder, device_map=layers | rest, offload_folder=tmp_path / "offload")


@pytest.fixture(scope="module")
def latent_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("latent")
    models.build(FAMILIES["latent"][0], **FAMILIES["latent"][1]).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_offloaded_layers_get_their_cache_where_they_compute(latent_folder, kind, store, tmp_path):
    whole, model = models.load(latent_folder), split_model(latent_folder, "disk", tmp_path)
    assert model.model.layers[3].self_attn.o_proj.weight.is_meta
    assert restored(whole, store) == 0
    assert restored(model, store, cache_implementation=kind) == 39


@pytest.mark.parametrize("static", [False, True])
def test_each_layers_cache_is_made_on_that_layers_device(latent_folder, static, monkeypatch):
    """The meta device stands in for a second GPU. Nothing can be computed there, so the placement is given."""
    model = models.load(latent_folder)
    cache, found = kvc.extract(model, IDS), placement_of(model)
    for index in (2, 3):
        monkeypatch.setitem(found.devices, index, torch.device("meta"))
    past = to_transformers(model, [cache], transformers.StaticCache(model.config, 64) if static else None)
    assert [(layer.keys.device.type, layer.values.device.type) for layer in past.layers] == [("cpu",) * 2] * 2 + [
        ("meta",) * 2
    ] * 2


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("devices", [(0, 0), (0, 1)])
@pytest.mark.gpu
def test_on_gpus(latent_folder, devices, kind, tokenizer, tmp_path):
    if torch.cuda.device_count() <= max(devices):
        pytest.skip(f"needs {max(devices) + 1} GPUs")
    model = split_model(latent_folder, devices[1], tmp_path, devices[0])
    cache = kvc.extract(model, IDS)
    past = kvc.inject(model, kvc.decompress(kvc.compress(cache)), IDS, into=transformers.StaticCache(model.config, 64))
    assert [layer.keys.device.index for layer in past.layers] == [devices[0]] * 2 + [devices[1]] * 2
    profile = kvc.calibrate(model, tokenizer, TEXT * 9, samples=3, sample_tokens=64)
    for codec in ("lossless", f"transform:step={profile.info.curve[0].step / 300}"):
        with kvc.Store("memory://", codec, profile=profile) as store:
            assert [restored(model, store, IDS.to(model.device), cache_implementation=kind) for _ in range(2)] == [
                0,
                39,
            ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, _: kvc.generate(model, [5, 6], store="memory://"), "must be an open Store"),
        (
            lambda model, _: kvc.generate(model, [5, 6], DynamicCache()),
            "not a DynamicCache; extract, from_transformers",
        ),
        (lambda model, _: kvc.inject(model, b"", [5, 6]), "expected a KVCache, not a bytes"),
        (lambda model, _: kvc.Store("memory://").get(model, [5]), "as from namespace"),
        (lambda model, _: kvc.Store("memory://").put(DynamicCache()), "expected a KVCache"),
        (lambda model, _: kvc.compress(torch.ones(3)), "not a Tensor"),
        (lambda model, path: kvc.save_dump(DynamicCache(), path), "expected a KVCache"),
        (lambda model, path: kvc.decompress(path), "load takes a file"),
        (lambda model, path: kvc.load(path.read_bytes()), "decompress takes the bytes"),
        (lambda model, path: kvc.load_dump(path), "compressed already"),
        (lambda model, path: kvc.load_dump(path, config="org/model"), "AutoConfig"),
    ],
)
def test_an_argument_of_the_wrong_kind_names_the_right_call(call, message, tiny, tmp_path):
    kvc.save(kvc.extract(tiny, [5, 6]), tmp_path / "a.kvc")
    with pytest.raises(kvc.KVCompressError, match=message):
        call(tiny, tmp_path / "a.kvc")
