"""The baseline: a greedy decode step in PyTorch, replayed from one CUDA graph.

Projections that share an input are one cuBLAS call, residual sums are its epilogue, and attention takes the
faster of the flash and cuDNN back ends. Unlike Headrace's steps, these stay at one position, and the host
never reads their tokens.
"""

import statistics
import warnings

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from shapes import Shape

_REPLAYS = 32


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
        x = self.embedding[self.tokens]
        for layer in range(self.shape.layers):
            x.addmm_(self._attend(self._normed(x), layer), self.out[layer].T)
            gate, up = functional.linear(self._normed(x), self.gate_up[layer]).chunk(2, dim=-1)
            x.addmm_(functional.silu(gate) * up, self.down[layer].T)
        torch.argmax(functional.linear(self._normed(x), self.head), dim=-1, out=self.tokens)

    def _normed(self, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x, self.norm.shape, self.norm, 1e-5)

    def _attend(self, x: torch.Tensor, layer: int) -> torch.Tensor:
        shape = self.shape
        heads = functional.linear(x, self.qkv[layer], self.bias).unflatten(-1, (-1, shape.head))
        turned = heads[:, : shape.heads + shape.kv_heads]
        pairs = turned
        if shape.kind == "qwen3":
            pairs = functional.rms_norm(turned, self.head_norm.shape, self.head_norm, 1e-5)
        pairs = torch.view_as_complex(pairs.float().unflatten(-1, (-1, 2)))
        turned.copy_(torch.view_as_real(pairs * self.turn).flatten(-2))
        self.cache[layer, :, :, -1] = heads[:, shape.heads :]
        keys, values = self.cache[layer].chunk(2, dim=1)
        queries = heads[:, : shape.heads, None]
        return functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True).flatten(1)


def _time_graph(step: _Step) -> float:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    times = []
    for _ in range(3):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(_REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) / _REPLAYS)
    return statistics.median(times)


def time_torch(shape: Shape, batch: int, context: int) -> float:
    """Milliseconds a step. The device's memory is free again on return."""
    step = _Step(shape, batch, context, "cuda")
    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        try:
            with sdpa_kernel(backend):
                times.append(_time_graph(step))
        except RuntimeError as error:
            warnings.warn(f"{backend.name} is left out: {error}", stacklevel=1)
    del step
    torch.cuda.empty_cache()
    return min(times)
