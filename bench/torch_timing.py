"""Timing PyTorch from CUDA graphs, and its cuBLAS and attention alone."""

import math
import statistics
import warnings
from collections.abc import Callable

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_BURST_MS = 80
_BEYOND_CACHES = 128 << 20


def time_graph(call: Callable[[int], object], calls: int = 1, *, settled: bool = False) -> float:
    """Milliseconds a call, from a graph of `calls` of them. With `settled`, it is timed as ours are: the
    median of five bursts, after five that bring the card to its power limit."""
    call(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for number in range(calls):
            call(number)

    def burst(replays: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / replays

    burst(1)
    replays = math.ceil(_BURST_MS / burst(1))
    times = [burst(replays) for _ in range(10 if settled else 5)]
    return statistics.median(times[-5:]) / calls


def with_fastest_attention(time: Callable[[], float]) -> float:
    times = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION):
        try:
            with sdpa_kernel(backend):
                times.append(time())
        except RuntimeError as error:
            warnings.warn(f"{backend.name} is left out: {error}", stacklevel=1)
    return min(times)


def _random(size: tuple[int, ...], dtype: torch.dtype, deviation: float) -> torch.Tensor:
    """Uniform, as Headrace's random data is. The power that a card draws depends on the values."""
    bound = deviation * math.sqrt(3)
    return torch.empty(size, dtype=dtype, device="cuda").uniform_(-bound, bound)


def time_cublas(m: int, n: int, k: int, dtype: str) -> float:
    """Milliseconds a product. The calls take turns with copies of the weights, so that L2 has none."""
    torch.backends.cuda.matmul.allow_tf32 = True
    kind = torch.float32 if dtype == "tf32" else torch.bfloat16
    copies = min(1 << (math.ceil(_BEYOND_CACHES / (n * k * kind.itemsize)) - 1).bit_length(), 64)
    x, weights = _random((m, k), kind, k**-0.5), _random((copies, n, k), kind, k**-0.5)
    out = torch.empty((m, n), dtype=kind, device="cuda")
    return time_graph(lambda i: torch.mm(x, weights[i % copies].T, out=out), max(copies, 16), settled=True)


def time_attention(tokens: int) -> float:
    """Milliseconds for the heads of `headrace bench attention`."""
    queries, keys, values = (_random((1, heads, tokens, 128), torch.bfloat16, 1) for heads in (32, 8, 8))

    def attend(_: int) -> torch.Tensor:
        return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)

    return with_fastest_attention(lambda: time_graph(attend, 16, settled=True))
