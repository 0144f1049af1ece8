"""The baselines: a greedy decode step and a prompt in PyTorch, each replayed from one CUDA graph.

Projections that share an input are one cuBLAS call, residual sums are its epilogue, and attention takes the
faster of the flash and cuDNN back ends. Unlike Headrace's steps, these stay at one position, and the host
never reads their tokens.
"""

import torch
from torch.nn import functional

from shapes import Shape
from torch_timing import time_graph, with_fastest_attention


class _Step:
    def __init__(self, shape: Shape, batch: int, context: int, device: str) -> None:
        def random(*size: int) -> torch.Tensor:
            return torch.empty(size, dtype=torch.bfloat16, device=device).normal_(0, size[-1] ** -0.5)

        self.shape = shape
        layers, hidden, projected = (
            shape.layers,
            shape.hidden,
            (shape.heads + 2 * shape.kv_heads) * shape.head,
        )
        self.embedding = random(shape.vocab, hidden)
        self.head = self.embedding if shape.tied else random(shape.vocab, hidden)
        self.qkv = random(layers, projected, hidden)
        self.bias = random(projected) if shape.kind == "qwen2" else None
        self.out = random(layers, hidden, shape.heads * shape.head)
        self.gate_up = random(layers, 2 * shape.intermediate, hidden)
        self.down = random(layers, hidden, shape.intermediate)
        self.norm, self.head_norm = random(hidden) + 1, random(shape.head) + 1
        self.cache = random(layers, batch, 2 * shape.kv_heads, context, shape.head)
        self.turn = torch.exp(1j * torch.rand(shape.head // 2, device=device))
        self.tokens = torch.zeros(batch, dtype=torch.int64, device=device)

    def __call__(self) -> None:
        x = self._run_layers(self.shape.layers)
        torch.argmax(functional.linear(self._normed(x), self.head), dim=-1, out=self.tokens)

    def _run_layers(self, layers: int) -> torch.Tensor:
        x = self.embedding[self.tokens]
        for layer in range(layers):
            x.addmm_(self._attend(self._normed(x), layer), self.out[layer].T)
            gate, up = functional.linear(self._normed(x), self.gate_up[layer]).chunk(2, dim=-1)
            x.addmm_(functional.silu(gate) * up, self.down[layer].T)
        return x

    def _normed(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.norm.shape, self.norm, 1e-5)

    def _project(self, x: torch.Tensor, layer: int) -> torch.Tensor:
        shape = self.shape
        heads = functional.linear(x, self.qkv[layer], self.bias).unflatten(-1, (-1, shape.head))
        turned = heads[:, : shape.heads + shape.kv_heads]
        pairs = turned
        if shape.kind == "qwen3":
            pairs = functional.rms_norm(turned, self.head_norm.shape, self.head_norm, 1e-5)
        pairs = torch.view_as_complex(pairs.float().unflatten(-1, (-1, 2)))
        turned.copy_(torch.view_as_real(pairs * self.turn).flatten(-2))
        return heads

    def _attend(self, x: torch.Tensor, layer: int) -> torch.Tensor:
        heads = self._project(x, layer)
        self.cache[layer, :, :, -1] = heads[:, self.shape.heads :]
        keys, values = self.cache[layer].chunk(2, dim=1)
        queries = heads[:, : self.shape.heads, None]
        return functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True).flatten(1)


class _Prompt(_Step):
    """Like Headrace's, it only fills the cache, and so stops at the last layer's projections."""

    def __init__(self, shape: Shape, tokens: int, device: str) -> None:
        super().__init__(shape, 1, tokens, device)
        self.turn = torch.exp(1j * torch.rand(tokens, 1, shape.head // 2, device=device))
        self.tokens = torch.randint(shape.vocab, (tokens,), device=device)

    def __call__(self) -> None:
        last = self.shape.layers - 1
        self._cache(self._normed(self._run_layers(last)), last)

    def _cache(self, x: torch.Tensor, layer: int) -> torch.Tensor:
        heads = self._project(x, layer).transpose(0, 1)[None]
        self.cache[layer] = heads[:, self.shape.heads :]
        return heads[:, : self.shape.heads]

    def _attend(self, x: torch.Tensor, layer: int) -> torch.Tensor:
        queries = self._cache(x, layer)
        keys, values = self.cache[layer].chunk(2, dim=1)
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=True
        )
        return attended[0].transpose(0, 1).flatten(1)


def _time(step: _Step) -> float:
    return with_fastest_attention(lambda: time_graph(lambda _: step()))


def time_torch(shape: Shape, batch: int, context: int) -> float:
    """Milliseconds a step. The device's memory is free again on return."""
    ms = _time(_Step(shape, batch, context, "cuda"))
    torch.cuda.empty_cache()
    return ms


def time_torch_prompt(shape: Shape, tokens: int) -> float:
    """Likewise for a prompt."""
    ms = _time(_Prompt(shape, tokens, "cuda"))
    torch.cuda.empty_cache()
    return ms
