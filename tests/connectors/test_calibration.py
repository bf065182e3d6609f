import logging
import random
import weakref

import pytest
import torch
from support import models
from support.models import TEXT, divergence_on, random_ids

import kvcompress as kvc
from kvcompress.codecs.transform.statistics import Statistics
from kvcompress.connectors.transformers.calibration.cases import QUESTIONS, make_case
from kvcompress.connectors.transformers.calibration.run import ensure_profile
from kvcompress.connectors.transformers.calibration.texts import Text, choose_texts, pieces_of, read_corpus
from kvcompress.connectors.transformers.rope_probe import probe_ropes
from kvcompress.core.rope import unrotate

SMALL = {"samples": 3, "sample_tokens": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 512}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("llama", {"rope_parameters": YARN}),
        ("llama", {"rope_parameters": DYNAMIC}),
        ("gpt_neox", {"rotary_pct": 0.25}),
        ("phi", {"partial_rotary_factor": 0.5}),
        ("cohere", {}),
        ("glm", {"head_dim": 16}),
    ],
)
def test_the_probed_rope_makes_keys_independent_of_position(model_type, settings, dtype):
    model = models.build(model_type, **settings).to(dtype)
    ropes = probe_ropes(model)
    assert {index: set(named) for index, named in ropes.items()} == {index: {"key"} for index in range(4)}
    assert len({named["key"] for named in ropes.values()}) == 1
    # In the first layer a token's key depends on nothing else.
    keys = kvc.extract(model, [7] * 900).layers[0].tensors["key"].float()
    undone = unrotate(keys, ropes[0]["key"])
    assert (undone - keys[:, :1]).norm() < (1e-3 if dtype == torch.float32 else 2e-2) * keys.norm()


def test_learned_positions_are_not_rotated():
    assert probe_ropes(models.build("gpt2")) == {}


def test_the_curve_predicts_quality_on_new_text(tiny, tiny_profile):
    curve = tiny_profile.info.curve
    assert [point.ratio for point in curve] == sorted(point.ratio for point in curve)
    cache = kvc.extract(tiny, random_ids(88))
    divergence = divergence_on(tiny, cache, random_ids(60, 1).tolist())
    for point in curve[:3]:
        data = kvc.compress(cache, f"transform:step={point.step}", profile=tiny_profile)
        assert point.kl / 3 < divergence(kvc.decompress(data, profile=tiny_profile)) < point.kl * 3


def test_directions_that_the_model_ignores_get_the_least_weight(tokenizer):
    model = models.build(num_key_value_heads=4)
    model.model.layers[1].self_attn.o_proj.weight.data[:, :16] = 0  # nothing reads the first head
    profile = kvc.calibrate(model, tokenizer, TEXT * 9, **SMALL)
    weights = profile.tensors["layers.1.axes"].float() * profile.tensors["layers.1.scales"][:, None]
    by_head = weights.view(4, 32, 32).norm(dim=1)
    assert by_head[0].max() < by_head[1:].min()


@pytest.mark.parametrize(
    "model",
    [models.build("gpt2"), models.build("mistral", sliding_window=24), models.build().to(torch.bfloat16)],
    ids=["gpt2", "sliding", "bf16"],
)
def test_other_models_calibrate_and_a_fine_step_keeps_their_output(model, tokenizer, home):
    profile = kvc.calibrate(model, tokenizer, **SMALL)
    cache = kvc.extract(model, random_ids(300))
    restored = kvc.decompress(kvc.compress(cache, f"transform:step={profile.info.curve[0].step / 30}"))
    assert divergence_on(model, cache, random_ids(30, 1).tolist())(restored) < 0.003


def test_samples_are_not_held(tiny, tokenizer, monkeypatch):
    seen, alive, add = [], [], Statistics.add

    def watch(self, cache, gradients):
        seen.append(weakref.ref(cache))
        alive.append(sum(reference() is not None for reference in seen))
        add(self, cache, gradients)

    monkeypatch.setattr(Statistics, "add", watch)
    kvc.calibrate(tiny, tokenizer, TEXT * 20, samples=10, sample_tokens=48)
    assert len(alive) == 10 and max(alive) <= 2


def test_calibration_is_seeded_and_leaves_the_model_alone(tiny, tokenizer):
    state = torch.get_rng_state()
    ids = [kvc.calibrate(tiny, tokenizer, seed=seed, **SMALL).id for seed in (0, 0, 1)]
    assert ids[0] == ids[1] != ids[2]
    assert torch.get_rng_state().equal(state)
    assert all(weight.grad is None for weight in tiny.parameters())


def test_pieces_come_from_every_text_and_never_overlap(tokenizer):
    long = "".join(f"{number:05} " for number in range(9000))
    pieces = [tokenizer.decode(piece) for piece in pieces_of(tokenizer, [long, "x" * 100], 8, 40, random.Random(0))]
    assert sorted(len(piece) for piece in pieces if "x" in piece) == [20, 40, 40]
    starts = sorted(long.index(piece) for piece in pieces if "x" not in piece)
    assert len(starts) == 5 and min(torch.tensor(starts).diff()) >= 40


def test_the_corpus_fills_up_a_users_text_and_its_answers_are_in_its_texts(tokenizer):
    assert all(answer in entry.text for entry in read_corpus() for _, answer in entry.questions)
    texts, given = choose_texts(tokenizer, [TEXT * 200], 9, 300, random.Random(0))
    assert (given, [bool(text.questions) for text in texts]) == (6, [False] * 6 + [True] * 3)


@pytest.mark.parametrize("as_chat", [False, True])
def test_only_the_answers_of_questions_that_the_context_answers_are_scored(as_chat):
    tokenizer = models.byte_tokenizer(chat_template="{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}")
    questions = [("When?", "at dusk"), ("Who?", "a stranger"), ("What?", "the lamp")]
    case = make_case(tokenizer, Text(tokenizer(TEXT * 3).input_ids, questions), as_chat, random.Random(0))
    ids, scored = case.resumed_from(len(case.context) - 1).as_one(QUESTIONS)
    predicted = tokenizer.decode([token for token, counts in zip(ids[1:], scored, strict=False) if counts])
    assert predicted == ("at duskthe lamp" if as_chat else " at dusk the lamp")
    assert ids[0] == case.context[-1] and ("at dusk<user>\n\nQuestion: What?" in tokenizer.decode(ids)) == as_chat


def test_plain_samples_open_in_many_ways_and_some_with_the_text_itself():
    tokenizer = models.byte_tokenizer()
    text, rng = Text(tokenizer(TEXT * 3).input_ids, []), random.Random(0)
    contexts = [make_case(tokenizer, text, False, rng).context for _ in range(200)]
    openings = {tokenizer.decode(context).partition(TEXT)[0] for context in contexts}
    assert {"", "Reply with a few words.\n\nPassage: "} < openings


def test_a_text_too_short_to_use_is_refused(tiny, tokenizer):
    with pytest.raises(kvc.InputError, match="too short"):
        kvc.calibrate(tiny, tokenizer, "Hello.")


def test_an_unwritable_data_folder_fails_before_the_work(tiny, tokenizer, home):
    home.write_text("a file")
    with models.TokenCounter(tiny) as counter, pytest.raises(kvc.ProfileError, match="set KVCOMPRESS_HOME"):
        kvc.calibrate(tiny, tokenizer)
    assert counter.tokens == 0


def test_a_missing_profile_is_calibrated_once_and_announced(tiny, tokenizer, home, caplog):
    with caplog.at_level(logging.INFO, "kvcompress"):
        first = ensure_profile(tiny, tokenizer, quick=True)
        assert ensure_profile(tiny, tokenizer, quick=True).id == first.id
    assert caplog.text.count("being calibrated now") == 1
