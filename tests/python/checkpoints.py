"""Tiny checkpoints and tokenizers, written from nothing."""

import itertools
import json
import struct

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPECIALS = ["<s>", "</s>", "<|end|>"]
BOS, EOS, END = range(3)
VOCAB = 275  # more rows than either tokenizer has tokens, and no multiple of 8
HIDDEN, INTERMEDIATE, LAYERS = 128, 192, 2

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INTERMEDIATE,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "eos_token_id": EOS,
}

TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
[{{ message.role }}]{{ message.content }}<|end|>
{% endfor %}
{% if enable_thinking is false %}(no thinking){% endif %}
>"""


def byte_level_tokenizer():
    """As Llama 3 and Qwen have, with no merges: a token for each byte."""
    tokens = SPECIALS + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return with_specials(tokenizer)


def byte_fallback_tokenizer():
    """As Llama 2 and Mistral have: a dummy space at the start, and <0xNN> for what has no token."""
    tokens = SPECIALS + [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "H", "i", "é", "Hi", "▁Hi"]
    merges = [("H", "i"), ("▁", "Hi")]
    tokenizer = Tokenizer(
        models.BPE({token: i for i, token in enumerate(tokens)}, merges, byte_fallback=True)
    )
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return with_specials(tokenizer)


def numeral_tokenizer():
    """Spells each token as its id."""
    return Tokenizer(models.WordLevel({str(i): i for i in range(VOCAB)}, "0"))


def with_specials(tokenizer):
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return tokenizer


def ids_of(text):
    return byte_level_tokenizer().encode(text, add_special_tokens=False).ids


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1))


def edit_json(path, **changes):
    """A change to None removes the key."""
    edited = json.loads(path.read_text()) | changes
    write_json(path, {key: value for key, value in edited.items() if value is not None})


def write_tokenizer(folder, tokenizer=None, template=TEMPLATE):
    (tokenizer or byte_level_tokenizer()).save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "<|end|>", "chat_template": template}
    write_json(folder / "tokenizer_config.json", config)


def bf16_values(array):
    """Drops the bits that bf16 lacks."""
    return (np.asarray(array, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32)


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, tensor in tensors.items():
        content = (bf16_values(tensor).view(np.uint32) >> 16).astype("<u2").tobytes()
        offsets = [len(data), len(data) + len(content)]
        header[name] = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": offsets}
        data += content
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def write_shards(folder, tensors):
    weight_map = {name: f"model-0000{1 + i % 2}-of-00002.safetensors" for i, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        write_safetensors(
            folder / shard, {name: tensors[name] for name in tensors if weight_map[name] == shard}
        )
    write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})


def random_tensors(vocab=VOCAB):
    rng = np.random.default_rng(1)

    def matrix(rows, cols):
        return bf16_values(rng.normal(0, cols**-0.5, (rows, cols)))

    tensors = {
        "model.embed_tokens.weight": bf16_values(rng.normal(0, 1, (vocab, HIDDEN))),
        "model.norm.weight": np.ones(HIDDEN),
        "lm_head.weight": matrix(vocab, HIDDEN),
    }
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": np.ones(HIDDEN),
            "post_attention_layernorm": np.ones(HIDDEN),
            "self_attn.q_proj": matrix(HIDDEN, HIDDEN),
            "self_attn.k_proj": matrix(HIDDEN // 2, HIDDEN),
            "self_attn.v_proj": matrix(HIDDEN // 2, HIDDEN),
            "self_attn.o_proj": matrix(HIDDEN, HIDDEN),
            "mlp.gate_proj": matrix(INTERMEDIATE, HIDDEN),
            "mlp.up_proj": matrix(INTERMEDIATE, HIDDEN),
            "mlp.down_proj": matrix(HIDDEN, INTERMEDIATE),
        }
        tensors |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    return tensors


def successor_tensors(pairs, vocab=VOCAB):
    """Weights under which, for each (token, successor, strength), the one is followed by the other. The
    layers add nothing, and the output head matches a token's embedding in the row of its successor."""
    tensors = random_tensors(vocab)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            tensor[:] = 0
    for token, successor, strength in pairs:
        tensors["lm_head.weight"][successor] += strength * tensors["model.embed_tokens.weight"][token]
    return tensors


def scripted_tensors(script):
    """Weights under which each id of `script` is followed by the next."""
    assert len(set(script[:-1])) == len(script) - 1, "a token can have only one successor"
    return successor_tensors((*pair, 1) for pair in itertools.pairwise(script))


def write_model(folder, tensors=None, **config):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", CONFIG | config)
    write_safetensors(folder / "model.safetensors", tensors or random_tensors())
    write_tokenizer(folder)
    return folder
