import random
from types import SimpleNamespace

import numpy as np
import pytest
from torchmetrics.functional.text import squad

from kvcompress.eval import metrics
from kvcompress.eval.bootstrap import interval
from kvcompress.eval.results import Difference
from kvcompress.eval.verdict import judge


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


@pytest.mark.parametrize(
    ("prediction", "gold", "f1", "exact"),
    [
        ("厦门大学。", "厦门大学", 1, 1),
        ("在厦门大学举办", "厦门大学", 8 / 11, 0),
        ("“308”分", "308 分", 1, 1),
        ("東京タワーです", "東京タワー", 10 / 12, 0),
        ("서울 대학교", "서울", 2 / 3, 0),
    ],
)
def test_chinese_and_japanese_are_scored_by_character(prediction, gold, f1, exact):
    assert (metrics.f1(prediction, [gold]), metrics.exact_match(prediction, [gold])) == (pytest.approx(f1), exact)


def test_rouge_l_gives_lins_example():
    reference = ["police killed the gunman"]
    assert [metrics.rouge_l(text, reference) for text in ("Police kill the gunman.", "the gunman kill police")] == [
        0.75,
        0.5,
    ]


def test_a_code_is_retrieved_only_whole():
    assert [metrics.retrieved(text, ["1234"]) for text in ("It is 1234.", "12345", "123")] == [1, 0, 0]


def test_intervals_cover_the_truth_though_questions_on_a_context_move_together():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(100):
        counts = rng.integers(1, 12, 60)
        low, high = interval(counts * rng.normal(2, 5, 60), counts)
        covered += low <= 2 <= high
    assert 88 <= covered <= 99


def test_too_few_contexts_give_no_interval():
    assert interval([1] * 9, [50] * 9) is None
    assert interval([1] * 10, [2] * 10) == (0.5, 0.5)


@pytest.mark.parametrize(("contexts", "kl", "certain"), [(10, 0.01, False), (300, 0.01, True), (10, 0.0, True)])
def test_unchanged_scores_are_certain_only_of_an_exact_codec_or_many_contexts(contexts, kl, certain):
    differences = {"f1": Difference(0, 0, 0), "kl": Difference(kl, kl, kl)}
    row = SimpleNamespace(codec="ours", stored_bytes=1, differences=differences)
    assert judge(SimpleNamespace(summaries=[None, row], outcomes=[None] * contexts), 1).certain == certain
