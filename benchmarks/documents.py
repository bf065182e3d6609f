"""Time to the first token from documents on disk, beside a full prefill. Each context of the file is one turn.

python -m benchmarks.documents passages.json --model M
"""

import argparse
import tempfile
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcompress as kvc
from benchmarks.speed.measuring import faster
from kvcompress.connectors.transformers.prompts import chat_turn, encode

_ONE_TOKEN = {"max_new_tokens": 1, "do_sample": False}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("passages", type=Path, help="as benchmarks/passages.py writes it")
    parser.add_argument("--model", required=True)
    parser.add_argument("--contexts", type=int, default=9)
    parser.add_argument("--codecs", nargs="+", default=["none", "transform"])
    parser.add_argument("--recompute", nargs="+", type=float, default=[0, 0.1, 0.2, 1])
    args = parser.parse_args()
    model, tokenizer = AutoModelForCausalLM.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    turn = chat_turn(tokenizer, None)
    opening = encode(tokenizer, turn.before)

    prefills, joins = [], {setting: [] for setting in product(args.codecs, args.recompute)}
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        stores = {codec: stack.enter_context(kvc.Store(Path(folder, codec), codec)) for codec in args.codecs}
        for passage in kvc.read_questions(args.passages)[: args.contexts + 1]:
            documents = [encode(tokenizer, f"{text}\n\n") for text in passage.context.split("\n\n")]
            question = encode(tokenizer, passage.questions[0].text + turn.after)
            ids = torch.cat([torch.tensor(part) for part in (opening, *documents, question)])[None]
            prefills.append(_seconds(partial(model.generate, ids, attention_mask=torch.ones_like(ids), **_ONE_TOKEN)))
            for (codec, recompute), taken in joins.items():
                store = stores[codec]
                library = kvc.Documents(model, store, opening, recompute=recompute)
                stored = sum(library.add(document).tokens for document in documents)
                store.flush()
                before = store.stats().hit_tokens
                taken.append(_seconds(partial(library.generate, documents, question, **_ONE_TOKEN)))
                assert store.stats().hit_tokens - before == stored

    # The first turn warms up.
    print(f"A full prefill in {model.dtype}: {median(prefills[1:]):.2f} s")
    for (codec, recompute), taken in joins.items():
        row = faster(f"{codec}, recompute={recompute:g}", "a full prefill", taken[1:], prefills[1:], None)
        low, high = row.spread
        print(f"{row.work}: {median(row.ours):.2f} s, {row.figure:.2f} times sooner ({low:.2f} to {high:.2f})")


def _seconds(work: partial) -> float:
    started = perf_counter()
    work()
    return perf_counter() - started


if __name__ == "__main__":
    main()
