"""Tiny random models, built from Transformers' own classes."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 258
TEXT = "The keeper climbed the stairs at dusk, lit the lamp, and wrote the weather in his book. "

_SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,  # large enough for the output to depend on the cache
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}


def build(model_type="llama", seed=0, **settings):
    config = transformers.AutoConfig.for_model(model_type, **_SMALL | settings)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def byte_tokenizer(**settings):
    symbols = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", **settings
    )


def save_tiny_llama(folder, seed=0, **settings):
    build(seed=seed, **settings).to(torch.bfloat16).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def load(name, dtype=torch.float32, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options).eval()


def random_ids(count, seed=0):
    return torch.randint(2, VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))


class TokenCounter:
    """Counts the tokens that a model computes, to prove that the others were restored."""

    def __init__(self, model):
        self._embeddings, self.calls = model.get_input_embeddings(), []

    def __enter__(self):
        self._hook = self._embeddings.register_forward_hook(lambda _, inputs, __: self.calls.append(inputs[0].numel()))
        return self

    def __exit__(self, *_):
        self._hook.remove()

    @property
    def tokens(self):
        return sum(self.calls)


def divergence_on(model, cache, ids):
    """A function from a stand-in for the cache to the mean KL that it causes while the model reads `ids`."""
    from kvcompress.connectors.transformers.calibration.cases import Probe
    from kvcompress.connectors.transformers.calibration.probes import hold_back

    held = hold_back(model, cache, {"all": [Probe(list(ids), [True] * len(ids))]})
    return lambda restored: float(held.divergences(restored)["all"].mean())


def shorten_calibration(monkeypatch):
    """Its samples are short, and it holds back few, since it reads those again for every point of its curve."""
    from kvcompress.connectors.transformers.calibration import run

    monkeypatch.setattr(run, "_FULL", run._FULL._replace(sample_tokens=96, held_back=2))
