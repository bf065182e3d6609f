"""Peak memory of an evaluation, with some questions and with ten times as many. Linux only.

python benchmarks/evaluation.py [--questions 40]
"""

import argparse
import tempfile

from memory import peak_bytes, reset_peak
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

import kvcompress as kvc
from kvcompress.eval.data import Passage, Question
from kvcompress.eval.tasks import QuestionAnswering

_FOR_EACH_CONTEXT = 4


def passages(questions: int) -> list[Passage]:
    asked = tuple(Question(str(number), f"Who came {number}?", ("The keeper",)) for number in range(_FOR_EACH_CONTEXT))
    return [Passage(f"On day {day} the keeper came. " * 20, asked) for day in range(questions // _FOR_EACH_CONTEXT)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--questions", type=int, default=40)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    # Random and narrow, with a large cache and a real vocabulary, so that kept caches or predictions would show.
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 128}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=4, **sizes)).eval()
    for questions in (args.questions, 10 * args.questions):
        reset_peak()
        with tempfile.TemporaryDirectory() as folder:
            task = QuestionAnswering(tokenizer, passages(questions), max_new_tokens=2)
            result = kvc.evaluate(model, tokenizer, task, ["fp8"], folder=folder)
        caches = result.summaries[0].raw_bytes
        print(f"{questions} questions, with {caches / 1e6:.0f} MB of caches: {peak_bytes() / 1e6:.0f} MB at the peak")


if __name__ == "__main__":
    main()
