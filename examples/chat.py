"""A chat of several turns. Each computes only what is new: python examples/chat.py [MODEL] [STORE]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcompress as kvc

name = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
messages = [{"role": "system", "content": "You help a beekeeper. Answer in one short sentence."}]

with kvc.Store(sys.argv[2] if len(sys.argv) > 2 else "memory://") as store:
    for question in ("What do drones eat?", "How long do they live?", "And the queen?"):
        messages.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        length, before = inputs["input_ids"].shape[1], store.stats().hit_tokens
        output = kvc.generate(model, inputs, store=store, max_new_tokens=24, do_sample=False)
        reply = tokenizer.decode(output[0, length:], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
        print(f"{question} [restored {store.stats().hit_tokens - before} of {length} tokens]\n{reply}\n")
