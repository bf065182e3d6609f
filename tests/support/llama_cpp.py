"""A real llama-server on loopback, and GGUF files of Transformers models for it."""

import json
import subprocess
import urllib.request
from contextlib import contextmanager, suppress

import gguf

from support.servers import free_port, wait_until

# By Transformers' model type: llama.cpp's architecture, and whether that turns neighbouring channels together.
ARCHITECTURES = {
    "llama": ("llama", True),
    "mistral": ("llama", True),
    "mixtral": ("llama", True),
    "granite": ("granite", True),
    "smollm3": ("smollm3", True),
    "olmo": ("olmo", True),
    "qwen2": ("qwen2", False),
    "qwen3": ("qwen3", False),
    "qwen3_moe": ("qwen3moe", False),
    "phi3": ("phi3", False),
    "olmo2": ("olmo2", False),
    "gemma": ("gemma", False),
    "gemma2": ("gemma2", False),
    "gemma3_text": ("gemma3", False),
}

# Where gguf's table of names is ambiguous or lacks one.
_LAYER_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "mlp.experts.gate": "ffn_gate_exps",
    "mlp.experts.up": "ffn_up_exps",
    "mlp.experts.down_proj": "ffn_down_exps",
}
_TWO_NORMS = {"post_attention_layernorm": "ffn_norm"}


def save_gguf(model, tokenizer, path):
    config = model.config
    architecture, interleaves = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    _add_settings(writer, config, head_dim)
    _add_vocabulary(writer, tokenizer)
    names = gguf.get_tensor_name_map({v: k for k, v in gguf.MODEL_ARCH_NAMES.items()}[architecture], 64)
    own = _LAYER_NAMES | ({} if architecture in ("gemma2", "gemma3", "olmo2") else _TWO_NORMS)
    for name, weight in _weights(model):
        if interleaves and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            weight = weight + 1
        layer, _, rest = name.removeprefix("model.layers.").removesuffix(".weight").partition(".")
        theirs = f"blk.{layer}.{own[rest]}.weight" if rest in own else names.get_name(name, (".weight", ".bias"))
        writer.add_tensor(theirs, weight.contiguous().numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


def _weights(model):
    for name, weight in model.named_parameters():
        if name.endswith("experts.gate_up_proj"):
            halves = weight.detach().float().chunk(2, 1)
            yield from zip((name.replace("gate_up_proj", part) for part in ("gate", "up")), halves, strict=True)
        else:
            yield name, weight.detach().float()


def _add_settings(writer, config, head_dim):
    rope = config.rope_parameters
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
    writer.add_layer_norm_rms_eps(getattr(config, "rms_norm_eps", 1e-5))
    writer.add_layer_norm_eps(1e-5)
    if config.model_type in ("gemma2", "gemma3_text"):
        writer.add_sliding_window(config.sliding_window)
    if config.model_type in ("mixtral", "qwen3_moe"):
        writer.add_expert_count(2)
        writer.add_expert_used_count(2)
        writer.add_expert_feed_forward_length(config.intermediate_size)
    if config.model_type == "granite":
        writer.add_logit_scale(config.logits_scaling)
        writer.add_attention_scale(config.attention_multiplier)


def _add_vocabulary(writer, tokenizer):
    vocabulary, special = tokenizer.get_vocab(), set(tokenizer.added_tokens_decoder)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    tokens = sorted(vocabulary, key=vocabulary.get)
    if not merges:  # a random model says any byte, and the server fails on what is not UTF-8
        tokens = [token if tokenizer.decode([n]).isascii() else f"[{n}]" for n, token in enumerate(tokens)]
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in special else 1 for token in range(len(vocabulary))])
    writer.add_token_merges([" ".join(pair) for pair in merges] or ["<s> </s>"])
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)


class Server:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"
        self._open = urllib.request.build_opener(urllib.request.ProxyHandler({})).open

    def is_up(self):
        with suppress(OSError), self._open(f"{self._url}/health"):
            return True

    def complete(self, ids, tokens=8, slot=0):
        """The greedy tokens, and how many of the prompt's were computed."""
        settings = {"n_predict": tokens, "temperature": 0, "ignore_eos": True, "return_tokens": True}
        reply = self._post("completion", prompt=list(map(int, ids)), id_slot=slot, **settings)
        return reply["tokens"], reply["timings"]["prompt_n"]

    def slot(self, action, filename="", slot=0):
        return self._post(f"slots/{slot}?action={action}", filename=str(filename))

    def _post(self, path, **body):
        with self._open(f"{self._url}/{path}", json.dumps(body).encode(), 120) as reply:
            return json.load(reply)


@contextmanager
def serving(model_file, *options):
    """Slots are files in the working folder. It has no other cache, so what it does not compute came from one."""
    port = free_port()
    command = f"llama-server --host 127.0.0.1 --port {port} --offline --no-ui --no-warmup -fit off -t 1 -c 2048 -cram 0"
    with subprocess.Popen(
        [*command.split(), "-ctxcp", "0", "--slot-save-path", ".", "-lv", "1", "-m", model_file, *map(str, options)]
    ) as process:
        try:
            server = Server(port)
            wait_until(lambda: server.is_up() or process.poll() is not None, 60)
            assert process.poll() is None, "llama-server did not start"
            yield server
        finally:
            process.kill()
