"""Stores what transformers makes of each small model in models/, for the accuracy gate.

Weights come from an integer hash that tests/support/checkpoints.cpp repeats, so only the tokens and the
outputs are kept. Keys of config.json that start with `test_` are read here and there alone.
Run it, with torch and transformers installed, after adding or changing a model.
"""

import json
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

LENGTH = 72  # past the end of the tallest KV page


def mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def hashes(name: str, count: int) -> NDArray[np.uint64]:
    key = np.zeros(1, np.uint64)
    for byte in name.encode():
        key = mix(key + np.uint64(byte))
    return mix(np.add(key, np.arange(count, dtype=np.uint64)))


def weight(name: str, shape: torch.Size, large_biases: bool) -> torch.Tensor:
    """Eight random bits times a power of two, which every stored type holds exactly."""
    bits = (hashes(name, shape.numel()) >> np.uint64(56)).astype(np.int64)
    values = (bits - 128) / 128
    if name.endswith("norm.weight"):
        values = 0.5 + bits // 2 / 128
    elif len(shape) == 2:
        values *= 2.0 ** (1 - (shape[1].bit_length() - 1) // 2)
    result = torch.tensor(values, dtype=torch.float32).reshape(shape)
    # A slow RoPE pair that is the same in every key adds thousands to all scores alike. That leaves
    # the softmax as it was, unless scores are rounded to 16 bits.
    if large_biases and name.endswith(("q_proj.bias", "k_proj.bias")):
        result[31::32] = 300
    if large_biases and name.endswith("k_proj.weight"):
        result[31::32] = 0
    return result


def parameter(name: str, shape: torch.Size, large_biases: bool) -> torch.Tensor:
    """Experts are hashed one by one, under the names that they have in a published checkpoint."""
    module, _, projections = name.rpartition(".")
    if not module.endswith(".experts"):
        return weight(name, shape, large_biases)
    parts = projections.removesuffix("_proj").split("_")
    each = torch.Size([shape[1] // len(parts), shape[2]])
    names = [f"{module}.{expert}.{part}_proj.weight" for expert in range(shape[0]) for part in parts]
    return torch.cat([weight(name, each, False) for name in names]).reshape(shape)


def build(folder: Path, dtype: torch.dtype) -> torch.nn.Module:
    config = AutoConfig.from_pretrained(folder)
    model: torch.nn.Module = AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
    large_biases = getattr(config, "test_large_biases", False)
    for name, tensor in model.named_parameters():
        tensor.copy_(parameter(name, tensor.shape, large_biases))
    return model.eval()


def router_logits(model: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    """[layers with experts, positions, experts]"""
    return torch.stack(model(tokens[None], output_router_logits=True).router_logits).float()


def margins(scores: torch.Tensor, top: int) -> torch.Tensor:
    """The lead of the last chosen expert over the next, for each layer and token."""
    ranked = scores.topk(top + 1).values
    return ranked[..., -2] - ranked[..., -1]


def clearly_routed(model: torch.nn.Module, config: dict[str, int], length: int) -> torch.Tensor:
    """Tokens whose experts no rounding can change: each is the unused one with the widest margin."""
    tokens: list[int] = []
    cache = DynamicCache()
    for _ in range(length):
        unused = [token for token in range(config["vocab_size"]) if token not in tokens]
        cache.batch_repeat_interleave(len(unused))
        step = model(torch.tensor(unused)[:, None], cache=cache, output_router_logits=True)
        best = margins(torch.stack(step.router_logits), config["num_experts_per_tok"]).amin(0).argmax()
        cache.batch_select_indices(best[None])
        tokens.append(unused[best])
    return torch.tensor(tokens)


@torch.no_grad()
def make_reference(folder: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    length = config.get("test_length", LENGTH)
    kept = torch.arange(length - config.get("test_kept", length), length)
    period = config.get("test_period")
    if period:  # only at its multiples, and on either side of those
        kept = kept[(kept + 1) % period < 3]
    models = build(folder, torch.float32), build(folder, torch.bfloat16)
    if "num_experts" in config:
        tokens = clearly_routed(models[0], config, length)
        wide, moved = (
            margins(router_logits(model, tokens), config["num_experts_per_tok"]) for model in models
        )
        margin, noise = wide.min(), (moved - wide).abs().max()
        print(f"{folder.name}: the routers' least margin is {margin:.3f}, and bf16 moves one by {noise:.3f}")
        assert margin > 2 * noise, "the gate allows twice the error of bf16, which must not change a choice"
    else:
        tokens = torch.tensor((hashes("tokens", length) % np.uint64(config["vocab_size"])).astype(np.int64))
    exact, rounded = (model(tokens[None]).logits[0, kept].float() for model in models)
    error = ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).max()
    tensors = {"tokens": tokens.float(), "logits": exact.clone(), "bf16_error": error[None]}
    if period:
        tensors["positions"] = kept.float()
    save_file(tensors, folder / "reference.safetensors")
    print(f"{folder.name}: the error of transformers in bf16 is {error:.4f}")


if __name__ == "__main__":
    for model_folder in sorted((Path(__file__).parent / "models").iterdir()):
        make_reference(model_folder)
