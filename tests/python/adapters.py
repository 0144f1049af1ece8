"""PEFT adapters for the tiny Llama, and that model in NumPy as a reference."""

import numpy as np

from checkpoints import CONFIG, LAYERS, bf16_values, write_json, write_safetensors

HEAD = 64


def write_adapter(folder, tensors, rank, targets=("_proj",), seed=0):
    """Returns `tensors` with the adapter merged into them."""
    rng = np.random.default_rng([seed, rank])
    factors, merged = {}, dict(tensors)
    for name, weight in tensors.items():
        if any(target in name for target in targets):
            module = "base_model.model." + name.removesuffix(".weight")
            a = bf16_values(rng.normal(0, weight.shape[1] ** -0.5, (rank, weight.shape[1])))
            b = bf16_values(rng.normal(0, 0.2 * rank**-0.5, (weight.shape[0], rank)))
            factors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            merged[name] = weight + 2 * b @ a
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank})
    write_safetensors(folder / "adapter_model.safetensors", factors)
    return merged


def logprobs_of(tensors, ids):
    """For each position, of the token after it."""
    angles = np.outer(np.arange(len(ids)), 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD))

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + CONFIG["rms_norm_eps"])

    def turn(x):
        turned = (x[:, : HEAD // 2] + 1j * x[:, HEAD // 2 :]) * np.exp(1j * angles)
        return np.hstack([turned.real, turned.imag])

    def log_softmax(x):
        x = x - x.max(-1, keepdims=True)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))

    def attend(q, k, v):
        scores = np.where(np.tri(len(ids), dtype=bool), turn(q) @ turn(k).T / HEAD**0.5, -np.inf)
        return np.exp(log_softmax(scores)) @ v

    x = tensors["model.embed_tokens.weight"][ids]
    for layer in range(LAYERS):
        q, k, v, o = (tensors[f"model.layers.{layer}.self_attn.{name}_proj.weight"].T for name in "qkvo")
        gate, up, down = (
            tensors[f"model.layers.{layer}.mlp.{name}_proj.weight"].T for name in ("gate", "up", "down")
        )
        h = norm(x)
        x = x + np.hstack([attend(head, h @ k, h @ v) for head in np.hsplit(h @ q, 2)]) @ o
        h = norm(x)
        x = x + ((h @ gate) / (1 + np.exp(-h @ gate)) * (h @ up)) @ down
    return log_softmax(norm(x) @ tensors["lm_head.weight"].T)


def regret(tensors, prompt, output):
    """How far the worst token of a greedy output is below the likeliest one."""
    logprobs = logprobs_of(tensors, prompt + output[:-1])[len(prompt) - 1 :]
    return (logprobs.max(-1) - logprobs[np.arange(len(output)), output]).max()
