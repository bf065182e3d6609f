"""Makes a set like a search's results from a SQuAD file: each context is four to eight shuffled passages."""

import argparse
import json
import random
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("squad", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--questions", type=int, default=4, help="for each context, each about another passage")
    args = parser.parse_args()

    draw, contexts = random.Random(0), []
    passages = [passage for article in json.loads(args.squad.read_bytes())["data"] for passage in article["paragraphs"]]
    draw.shuffle(passages)
    while len(passages) >= 8:
        chosen = [passages.pop() for _ in range(draw.randint(4, 8))]
        asked = [draw.choice(passage["qas"]) for passage in draw.sample(chosen, min(args.questions, len(chosen)))]
        # A blank line ends a passage, so none may have one of its own.
        contexts.append({"context": "\n\n".join(" ".join(p["context"].split()) for p in chosen), "qas": asked})
    args.output.write_text(json.dumps({"data": [{"paragraphs": contexts}]}))


if __name__ == "__main__":
    main()
