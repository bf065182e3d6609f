"""Answers from a folder of .txt files, each cached once: python examples/documents.py FOLDER QUESTION [MODEL]"""

import re
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcompress as kvc

folder, question, name = [*sys.argv[1:], "HuggingFaceTB/SmolLM2-135M-Instruct"][:3]
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
texts = [path.read_text(encoding="utf-8-sig").strip() + "\n\n" for path in sorted(Path(folder).glob("*.txt"))]


def encode(text):
    return tokenizer(text, add_special_tokens=False).input_ids


def words(text):
    return set(re.findall(r"\w+", text.lower()))


message = {"role": "user", "content": f"Answer from these documents.\n\nDOCUMENTS{question}"}
prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
opening, ending = map(encode, prompt.split("DOCUMENTS", 1))

with kvc.Store("memory://") as store:
    library = kvc.Documents(model, store, opening)
    for text in texts:
        library.add(encode(text))
    # A search of your own goes here. The documents may come in any order.
    found = [encode(text) for text in sorted(texts, key=lambda text: len(words(text) & words(question)))[-4:]]
    before = store.stats().hit_tokens
    output = library.generate(found, ending, max_new_tokens=32, do_sample=False)
    print(f"Restored {store.stats().hit_tokens - before} tokens, of {len(found)} documents.")
    length = len(opening) + sum(map(len, found)) + len(ending)
    print(tokenizer.decode(output[0, length:], skip_special_tokens=True))
