"""Transformers' cache objects, saved with `torch.save`."""

import pickle
from pathlib import Path

import pytest
import torch
import transformers
from support.cache_objects import IDS, KINDS, build, filled

import kvcompress as kvc

OLDER = sorted((Path(__file__).parents[1] / "golden" / "other_programs").glob("*.pt"))
WITH_LOGITS = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_goes_on(path, kind, **options):
    model, prompt = build(kind.partition("-")[0]), torch.cat([IDS, IDS[:3]])
    cache = kvc.load_dump(path, **options)
    found, expected = (kvc.generate(model, prompt, given, **WITH_LOGITS).logits for given in (cache, None))
    assert cache.tokens == len(IDS)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_this_versions_objects_are_read(kind):
    torch.save({"past": filled(kind), "input_ids": IDS[None]}, "saved.pt")
    assert_goes_on("saved.pt", kind)


@pytest.mark.parametrize("path", OLDER, ids=lambda path: path.stem)
def test_those_of_transformers_4_are_read(path):
    assert_goes_on(path, path.name, token_ids=IDS)


def test_none_of_their_code_runs(monkeypatch):
    torch.save(filled("llama-dynamic"), "saved.pt")
    for kind in (transformers.DynamicCache, transformers.cache_utils.DynamicLayer):
        monkeypatch.setattr(kind, "__setstate__", lambda *_: pytest.fail("it ran"), raising=False)
    assert kvc.load_dump("saved.pt").tokens == len(IDS)


def test_a_row_of_a_batch_is_chosen():
    keys = torch.randn(3, 2, 5, 4)
    torch.save(transformers.DynamicCache([(keys, -keys)]), "saved.pt")
    assert kvc.load_dump("saved.pt", row=2).layers[0].tensors["value"].equal(-keys[2])


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("kind", ["llama-static", "lfm2-own"])
@pytest.mark.parametrize(
    "save",
    [
        pickle.dump,
        lambda past, file: torch.save(transformers.modeling_outputs.CausalLMOutputWithPast(None, IDS, past), file),
    ],
    ids=["pickle", "in an output"],
)
def test_the_line_that_a_refusal_gives_converts_the_file(kind, save):
    with Path("saved.pt").open("wb") as file:
        save(filled(kind), file)
    with pytest.raises(kvc.InputError) as refusal:
        kvc.load_dump("saved.pt")
    exec(str(refusal.value).partition("in Python: ")[2], {})
    assert_goes_on("saved.plain.pt", kind, token_ids=IDS)


def test_what_is_not_read_is_named():
    past = filled("llama-dynamic")
    for saved, message in [
        (transformers.EncoderDecoderCache(past, past), "Transformers' EncoderDecoderCache, which is not read"),
        ([past, filled("llama-dynamic")], "several cache objects"),
        (transformers.DynamicCache(), "DynamicCache is empty"),
    ]:
        torch.save(saved, "saved.pt")
        with pytest.raises(kvc.KVCompressError, match=message):
            kvc.load_dump("saved.pt")


def test_a_static_cache_shorter_than_the_window_does_not_give_its_length_as_that():
    model = build("gemma2")
    past = transformers.StaticCache(config=model.config, max_cache_len=6)
    kvc.inject(model, kvc.extract(model, IDS[:5]), IDS[:6], into=past)
    torch.save(past, "saved.pt")
    assert [kvc.load_dump("saved.pt", config=config).layers[0].window for config in (None, model.config)] == [None, 8]


def test_a_static_layer_with_a_hole_is_refused():
    past = filled("llama-static")
    for layer in past.layers:
        vars(layer).pop("cumulative_length", None)
    past.layers[0].keys[:, :, 3] = 0
    torch.save(past, "saved.pt")
    with pytest.raises(kvc.InputError, match="unused slots between its tokens"):
        kvc.load_dump("saved.pt")
