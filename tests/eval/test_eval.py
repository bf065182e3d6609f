import json
import random
from pathlib import Path

import pytest
import torch
from support import models
from support.models import TEXT, TokenCounter
from torchmetrics.functional.text import squad

import kvcompress as kvc
from kvcompress.eval import metrics
from kvcompress.eval.data import Passage, Question, first_questions
from kvcompress.eval.qa import QuestionAnswering
from kvcompress.eval.sample import SAMPLE

SHARED = Path(__file__).parents[3] / "shared" / "data"
PASSAGES = [
    Passage(
        TEXT * 2, (Question("a", "When?", ("at dusk",)), Question("b", "What did he light?", ("the lamp", "lamp")))
    ),
    Passage(TEXT[::-1], (Question("c", "Who?", ("keeper",)),)),
]


def squad_file(path, qas, context="Some text."):
    path.write_text(json.dumps({"data": [{"paragraphs": [{"context": context, "qas": qas}]}]}))
    return path


def test_scores_equal_those_of_torchmetrics():
    rng = random.Random(0)
    words = ["the", "A", "an", "cat", "Cat,", "cats", "3.5", "it's", "-", "été", "the-end", ""]
    for _ in range(1000):
        prediction, gold = (" ".join(rng.choices(words, k=rng.randrange(5))) for _ in range(2))
        theirs = squad({"prediction_text": prediction, "id": "1"}, {"answers": {"text": [gold]}, "id": "1"})
        assert 100 * metrics.f1(prediction, [gold]) == pytest.approx(float(theirs["f1"]))
        assert 100 * metrics.exact_match(prediction, [gold]) == theirs["exact_match"]


def test_the_best_gold_answer_counts_and_none_means_silence():
    assert metrics.f1("red barn", ["blue sky", "the red house"]) == 0.5
    assert (metrics.f1("", []), metrics.f1("anything", []), metrics.exact_match("", ["x"])) == (1, 0, 0)


def test_squad_2_is_read_with_its_unanswerable_questions(tmp_path):
    qas = [
        {"id": "x", "question": "Q1?", "answers": [{"text": "a", "answer_start": 0}, {"text": "b"}]},
        {"question": "Q2?", "answers": [], "is_impossible": True, "plausible_answers": [{"text": "c"}]},
    ]
    assert kvc.read_squad(squad_file(tmp_path / "d", qas)) == [
        Passage("Some text.", (Question("x", "Q1?", ("a", "b")), Question("2", "Q2?", ())))
    ]


@pytest.mark.parametrize(
    ("qas", "message"),
    [
        ([], "has no questions"),
        ([{"question": "Q?"}], r"missing required field `answers` - at `\$.data\[0\].paragraphs\[0\].qas\[0\]`"),
        ([{"id": "x", "question": " ", "answers": []}], "question x or its context is empty"),
    ],
)
def test_a_malformed_file_names_the_place(qas, message, tmp_path):
    with pytest.raises(kvc.InputError, match=message):
        kvc.read_squad(squad_file(tmp_path / "d", qas))


@pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared/data")
def test_xquad_is_read_whole():
    passages = kvc.read_squad(SHARED / "xquad" / "xquad.en.json")
    assert (len(passages), sum(len(passage.questions) for passage in passages)) == (240, 1190)


def test_the_limit_counts_questions():
    assert [[len(p.questions) for p in first_questions(PASSAGES, limit)] for limit in (1, 2, 9)] == [[1], [2], [2, 1]]


def test_each_context_is_prefilled_once_and_sizes_are_real(tiny, tokenizer, tiny_profile):
    task = QuestionAnswering(tiny, tokenizer, PASSAGES)
    contexts = [task.tokenise(passage).context for passage in PASSAGES]
    assert all("Question" not in tokenizer.decode(context) for context in contexts)
    options = {"profile": tiny_profile, "cache_dtype": torch.bfloat16, "max_new_tokens": 6}
    with TokenCounter(tiny) as counter:
        result = kvc.evaluate(tiny, tokenizer, PASSAGES, ["lossless", "none", "transform:tiny"], **options)
    assert [counter.calls.count(len(context)) for context in contexts] == [1, 1]

    none, lossless, transform = result.summaries
    assert (none.codec, none.ratio, none.kl) == ("none", 1, 0)
    assert (lossless.kl, lossless.same_answers) == (0, 100)
    assert transform.kl > 0 and transform.profile == tiny_profile.id
    caches = [kvc.extract(tiny, context, dtype=torch.bfloat16) for context in contexts]
    for summary in (lossless, transform):
        stored = sum(len(kvc.compress(cache, summary.codec, profile=tiny_profile)) for cache in caches)
        assert summary.ratio == sum(cache.nbytes for cache in caches) / stored


@torch.no_grad()
def test_kl_is_per_token_of_the_gold_answer(tiny, tokenizer, tiny_profile):
    task, terms = QuestionAnswering(tiny, tokenizer, PASSAGES), []
    for context, prompts, answers in map(task.tokenise, PASSAGES):
        exact = kvc.extract(tiny, context)
        lossy = kvc.decompress(kvc.compress(exact, "transform:tiny", profile=tiny_profile), profile=tiny_profile)
        for prompt, gold in zip(prompts, answers, strict=True):
            for length in range(len(gold)):
                options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
                p, q = (
                    kvc.generate(tiny, context + prompt + gold[:length], c, **options).logits[0] for c in (exact, lossy)
                )
                terms.append(
                    torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x) for x in (p, q)))
                )
    result = kvc.evaluate(tiny, tokenizer, PASSAGES, ["transform:tiny"], profile=tiny_profile, max_new_tokens=1)
    assert result.summaries[1].kl == pytest.approx(float(torch.cat(terms).mean()), rel=1e-3)


def test_a_context_past_the_models_length_stops_the_run_before_it_starts(tokenizer):
    with pytest.raises(kvc.InputError, match=r"question a needs \d+ positions, but the model has 100"):
        kvc.evaluate(models.build(max_position_embeddings=100), tokenizer, PASSAGES, ["lossless"])


def test_a_real_model_answers_from_a_restored_cache(smol):
    result = kvc.evaluate(*smol, [SAMPLE], ["lossless"], cache_dtype=torch.bfloat16, max_new_tokens=16)
    none, lossless = result.summaries
    assert none.f1 > 10
    assert (lossless.f1, lossless.same_answers, lossless.kl) == (none.f1, 100, 0)
