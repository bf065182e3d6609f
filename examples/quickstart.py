"""The README's example: compress a prompt's cache, and generate from it."""

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcompress as kvc

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
ids = tokenizer("The lighthouse was built in 1859 on a granite reef. It was built in").input_ids
data = kvc.compress(kvc.extract(model, ids))  # or with "transform", after kvc.calibrate(model, tokenizer)
output = kvc.generate(model, ids, kvc.decompress(data), max_new_tokens=5)
print(len(data), "bytes:", tokenizer.decode(output[0]))
