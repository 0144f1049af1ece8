"""A batch-1 norm and MLP block from the graph API, against the same under torch.compile with CUDA graphs.

Each side is called from Python once for each block, and feeds a block's output to the next. The blocks have
weights of their own, far more in all than L2 holds. PyTorch is timed in each of the ways below, and the
comparison is with its best.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional

import headrace
from shapes import SHAPES, Shape

_EPS = 1e-5
_BEYOND_CACHES = 1 << 30
_BURST_MS = 100

# A compiler setting, for which a product of one row becomes a reduction that fuses with its neighbours.
_TUNINGS = {"plain": {}, "tuned": {"coordinate_descent_tuning": True}}

Weights = dict[str, torch.Tensor]
Pass = Callable[[], torch.Tensor]


def random_weights(shape: Shape) -> Weights:
    def random(*size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.bfloat16, device="cuda").normal_(0, size[-1] ** -0.5)

    return {
        "norm": random(shape.hidden) + 1,
        "gate": random(shape.intermediate, shape.hidden),
        "up": random(shape.intermediate, shape.hidden),
        "down": random(shape.hidden, shape.intermediate),
    }


def block(
    x: torch.Tensor, norm: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, down: torch.Tensor
) -> torch.Tensor:
    normed = functional.rms_norm(x, norm.shape, norm, _EPS)
    return x + functional.linear(
        functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up), down
    )


def block_graph(shape: Shape) -> headrace.Graph:
    graph = headrace.Graph()
    x = graph.input("x", (1, shape.hidden), "bf16")
    norm = graph.input("norm", (shape.hidden,), "bf16")
    gate = graph.input("gate", (shape.intermediate, shape.hidden), "bf16")
    up = graph.input("up", (shape.intermediate, shape.hidden), "bf16")
    down = graph.input("down", (shape.hidden, shape.intermediate), "bf16")
    normed = graph.rms_norm(x, norm, _EPS)
    inner = graph.swiglu(graph.linear(normed, gate), graph.linear(normed, up))
    graph.output("y", x + graph.linear(inner, down))
    return graph


def with_headrace(shape: Shape, layers: list[Weights], first: torch.Tensor, schedule: str) -> Pass:
    graph = block_graph(shape)
    programs = [graph.compile(str(first.device), schedule=schedule) for _ in layers]
    for program, weights in zip(programs, layers, strict=True):
        program.bind(weights)

    def run() -> torch.Tensor:
        x = first
        for program in programs:
            y = torch.empty_like(x)
            program.run({"x": x, "y": y})
            x = y
        return x

    return run


def with_own_graphs(layers: list[Weights], first: torch.Tensor, options: dict[str, bool]) -> Pass:
    """The graphs that torch.compile records by itself, as with mode="reduce-overhead"."""
    compiled = torch.compile(
        block, fullgraph=True, dynamic=False, options={"triton.cudagraphs": True, **options}
    )
    # It would copy any other input to a fixed address in each call.
    parameters = [{name: torch.nn.Parameter(array, False) for name, array in each.items()} for each in layers]

    def run() -> torch.Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        x = first
        for weights in parameters:
            x = compiled(x, **weights)
        return x

    return run


def with_captured_graphs(layers: list[Weights], first: torch.Tensor, options: dict[str, bool]) -> Pass:
    """A graph captured for each block, whose replay has no guards to test and no inputs to copy."""
    compiled = torch.compile(block, fullgraph=True, dynamic=False, options=options)
    graphs, outputs = [], [first]
    for weights in layers:
        compiled(outputs[-1], **weights)
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            outputs.append(compiled(outputs[-1], **weights))

    def run() -> torch.Tensor:
        for graph in graphs:
            graph.replay()
        return outputs[-1]

    return run


def time_pass(run: Pass) -> tuple[float, float]:
    """Microseconds from start to end, and for which the host is busy. The first is the median of five bursts,
    after five that bring the card to its power limit."""

    def burst(passes: int) -> tuple[float, float]:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(passes):
            run()
        queued = time.perf_counter()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / passes, (queued - start) * 1e6 / passes

    short = [burst(1) for _ in range(8)]  # these never fill the driver's queue, so the host does not wait
    whole, host = map(min, zip(*short, strict=True))
    passes = math.ceil(_BURST_MS * 1e3 / whole)
    return statistics.median([burst(passes)[0] for _ in range(10)][5:]), host


def compare(name: str, schedule: str) -> bool:
    shape = SHAPES[name]
    block_bytes = 6 * shape.hidden * shape.intermediate
    layers = [random_weights(shape) for _ in range(max(4, math.ceil(_BEYOND_CACHES / block_bytes)))]
    first = torch.randn(1, shape.hidden, dtype=torch.bfloat16, device="cuda")
    exact = first.float()
    for weights in layers:
        exact = block(exact, **{key: array.float() for key, array in weights.items()})

    ways: dict[str, Callable[[], Pass]] = {"headrace": partial(with_headrace, shape, layers, first, schedule)}
    for tuning, options in _TUNINGS.items():
        ways[f"torch.compile, {tuning}, own graphs"] = partial(with_own_graphs, layers, first, options)
        ways[f"torch.compile, {tuning}, captured"] = partial(with_captured_graphs, layers, first, options)

    print(f"{name}: {len(layers)} blocks of {block_bytes / 1e6:.0f} MB")
    print(f"{'':40}{'µs a block':>12}{'host µs':>10}{'GB/s':>8}{'error':>8}")
    times = {}
    for way, prepare in ways.items():
        torch.compiler.reset()
        try:
            run = prepare()
            whole, host = (each / len(layers) for each in time_pass(run))
        except RuntimeError as failure:
            if way == "headrace":
                raise
            print(f"  {way} is left out: {failure}")
            continue
        error = float((run().float() - exact).norm() / exact.norm())
        print(f"  {way:38}{whole:12.1f}{host:10.1f}{block_bytes / whole / 1e3:8.0f}{error:8.4f}", flush=True)
        if not error < 0.05:
            sys.exit(f"{way} gives a wrong result")
        times[way] = whole
    ours = times.pop("headrace")
    print(f"  headrace is {min(times.values()) / ours:.2f} times as fast as the best of those")
    return ours < min(times.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["Llama-3.1-8B", "Llama-3.2-1B"])
    parser.add_argument("--schedule", type=Path, help="a schedule for the graph")
    arguments = parser.parse_args()
    schedule = arguments.schedule.read_text() if arguments.schedule else ""
    torch.set_grad_enabled(False)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    wins = [compare(name, schedule) for name in arguments.shapes]
    return int(not all(wins))


if __name__ == "__main__":
    sys.exit(main())
