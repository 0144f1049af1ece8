"""Each operator of the graph API at a small and a large size, beside PyTorch. Both are called from Python."""

import math
import operator
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from torch.nn import functional

from headrace import DeviceError, Graph, InputError, Program, Value
from headrace._graph import Binary, Unary
from sweep_case import Result, Sweep

_EPS = 1e-5
_HEAD = 64
_BURSTS, _BURST_S = 5, 0.01
_WORST_ERROR = 0.02  # of the whole result, against PyTorch's. It only tells a wrong result from a right one


@dataclass(frozen=True)
class Size:
    rows: int
    cols: int  # whole heads
    outputs: int  # of a product
    sequence: int  # the length of attention's sequences, which divides the rows

    @property
    def key_cols(self) -> int:
        """Up to five heads of attention share their keys."""
        return self.cols // max(group for group in range(1, 6) if self.cols // _HEAD % group == 0)


SIZES = {
    "cuda": {"small": Size(6, 960, 704, 6), "large": Size(7000, 4800, 2880, 700)},
    "cpu": {"small": Size(6, 960, 704, 6), "large": Size(1400, 2240, 320, 140)},
}


@dataclass(frozen=True)
class Operator:
    inputs: str  # a letter for each, which random_input() knows
    ours: Callable[..., Value]  # of the graph and its inputs
    theirs: Callable[..., torch.Tensor]
    is_chain: bool = False
    types: tuple[torch.dtype, ...] = (torch.bfloat16, torch.float32)


def random_input(letter: str, size: Size, dtype: torch.dtype, device: str) -> torch.Tensor:
    rows, cols = size.rows, size.cols
    if letter == "i":  # indices or positions
        return torch.randint(rows, (rows, 1), dtype=torch.int32, device=device)
    if letter == "f":  # frequencies
        return torch.rand(1, _HEAD // 2, device=device) / rows
    if letter == "p":  # positive
        return torch.empty(rows, cols, dtype=dtype, device=device).uniform_(0.5, 2)
    shapes = {"x": (rows, cols), "r": (1, cols), "c": (rows, 1), "k": (rows, size.key_cols)}
    shapes |= {"w": (size.outputs, cols), "m": (cols, size.outputs)}
    return torch.randn(shapes[letter], dtype=dtype, device=device)


def rope(x: torch.Tensor, positions: torch.Tensor, frequencies: torch.Tensor) -> torch.Tensor:
    angles = (positions * frequencies)[:, None]
    (a, b), cos, sin = x.view(len(x), -1, _HEAD).chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype).flatten(1)


def attention(size: Size, *, causal: bool) -> Operator:
    batch = size.rows // size.sequence

    def theirs(*qkv: torch.Tensor) -> torch.Tensor:
        q, k, v = (x.view(batch, size.sequence, -1, _HEAD).transpose(1, 2) for x in qkv)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
        return heads.transpose(1, 2).reshape(size.rows, size.cols)

    ours = partial(Graph.attention, heads=size.cols // _HEAD, batch=batch, causal=causal)
    return Operator("xkk", ours, theirs, types=(torch.bfloat16,))


def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return functional.layer_norm(x, x.shape[1:], weight[0], bias[0], _EPS)


def functions() -> dict[str, Operator]:
    def unary(name: Unary) -> Operator:
        own: dict[str, Any] = {"gelu": functional.gelu, "silu": functional.silu}
        own["gelu_tanh"] = partial(functional.gelu, approximate="tanh")
        inputs = "p" if name in ("log", "sqrt", "rsqrt", "reciprocal") else "x"
        return Operator(inputs, lambda g, x: g.unary(name, x), own.get(name) or getattr(torch, name))

    def binary(name: Binary) -> Operator:
        return Operator("xp", lambda g, a, b: g.binary(name, a, b), getattr(torch, name))

    def reduction(name: Any, theirs: Any, axis: int) -> Operator:
        return Operator("x", lambda g, x: g.reduce(name, x, axis), lambda x: theirs(x, axis, keepdim=True))

    reductions = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin}
    return (
        {name: unary(name) for name in get_args(Unary)}
        | {name: binary(name) for name in get_args(Binary)}
        | {
            f"{name} of each {line}": reduction(name, theirs, axis)
            for name, theirs in reductions.items()
            for axis, line in enumerate(("column", "row"))
        }
    )


def operators(size: Size) -> dict[str, Operator]:
    def alike(inputs: str, function: Callable[..., Any]) -> Operator:
        """For a function that takes values as it does tensors."""
        return Operator(inputs, lambda _, *values: function(*values), lambda *x: function(*x).contiguous())

    def activated(graph: Graph, x: Value, weight: Value, bias: Value) -> Value:
        return graph.unary("gelu", graph.layer_norm(x, weight, bias, _EPS))

    return functions() | {
        "add a row": alike("xr", operator.add),
        "subtract a column": alike("xc", operator.sub),
        "multiply by a number": alike("x", lambda x: x * 3),
        "transpose": alike("x", lambda x: x.T),
        "slice": alike("x", lambda x: x[1:, 64:-128]),
        "linear": alike("xw", lambda x, weights: x @ weights.T),
        "matmul": alike("xm", operator.matmul),
        "cast": Operator("x", lambda g, x: g.cast(x, "bf16"), torch.Tensor.bfloat16, types=(torch.float32,)),
        "concat": Operator("xk", lambda g, *parts: g.concat(parts, 1), lambda *parts: torch.cat(parts, 1)),
        "gather": Operator("xi", Graph.gather, lambda table, ids: table.index_select(0, ids[:, 0])),
        "argmax": Operator("x", lambda g, x: g.apply("argmax", [x]), lambda x: x.argmax(1, keepdim=True)),
        "softmax": Operator("x", Graph.softmax, lambda x: x.softmax(1)),
        "layer_norm": Operator("xrr", partial(Graph.layer_norm, eps=_EPS), layer_norm),
        "rms_norm": Operator(
            "xr",
            partial(Graph.rms_norm, eps=_EPS),
            lambda x, w: functional.rms_norm(x, w.shape[1:], w[0], _EPS),
        ),
        "attention": attention(size, causal=False),
        "causal attention": attention(size, causal=True),
        "swiglu": Operator("xx", Graph.swiglu, lambda gate, up: functional.silu(gate) * up, is_chain=True),
        "rope": Operator("xif", Graph.rope, rope, is_chain=True),
        "layer_norm, gelu and add": Operator(
            "xxrr",
            lambda g, y, *rest: activated(g, *rest) + y,
            lambda y, *rest: functional.gelu(layer_norm(*rest)) + y,
            is_chain=True,
        ),
        "layer_norm, gelu and sum of each row": Operator(
            "xrr",
            lambda g, *inputs: g.reduce("sum", activated(g, *inputs), 1),
            lambda *inputs: functional.gelu(layer_norm(*inputs)).sum(1, keepdim=True),
            is_chain=True,
        ),
    }


@dataclass(frozen=True)
class Case:
    name: str
    operator: Operator
    size: Size
    dtype: torch.dtype

    def inputs(self, device: str) -> dict[str, torch.Tensor]:
        letters = enumerate(self.operator.inputs)
        return {f"{letter}{i}": random_input(letter, self.size, self.dtype, device) for i, letter in letters}

    def graph(self) -> Graph:
        graph = Graph()
        values = (graph.input(name, x.shape, x.dtype) for name, x in self.inputs("meta").items())
        result = self.operator.ours(graph, *values)
        graph.output("y", result)
        return graph


def cases(device: str, shape: tuple[int, int] | None = None) -> Iterator[Case]:
    """The large ones come first."""
    sizes = SIZES[device]
    if shape is not None:
        rows, cols = shape
        sizes = {f"{rows}x{cols}": Size(rows, cols, cols, math.gcd(rows, 1024))}
    for label, size in reversed(sizes.items()):
        for dtype, type_name in ((torch.bfloat16, "bf16"), (torch.float32, "f32")):
            for name, own in operators(size).items():
                if dtype in own.types:
                    yield Case(f"{name}, {label} {type_name}", own, size, dtype)


def milliseconds(call: Callable[[], object], device: str) -> float:
    """A call's time in the best of a few bursts. On the CPU it is the process's own time."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    wait = getattr(torch, device).synchronize

    def burst(calls: int) -> float:
        wait()
        start = clock()
        for _ in range(calls):
            call()
        wait()
        return (clock() - start) / calls

    calls = math.ceil(_BURST_S / burst(2))
    return 1e3 * min(burst(calls) for _ in range(_BURSTS))


def time_case(case: Case, program: Program, sweep: Sweep) -> Result:
    inputs = case.inputs(sweep.device)
    compiles = sweep.compiles_torch and case.operator.is_chain
    theirs = torch.compile(case.operator.theirs, dynamic=False) if compiles else case.operator.theirs
    expected = theirs(*inputs.values())
    actual = torch.empty_like(expected, dtype=None if expected.is_floating_point() else torch.int32)
    arrays = inputs | {"y": actual}
    program.run(arrays)
    program.wait()
    error = float((actual.float() - expected.float()).norm() / expected.float().norm())
    if not error <= _WORST_ERROR:
        return Result(case.name, sweep.device, error=f"it differs from PyTorch's result by {error:.1%}")
    ours_ms = milliseconds(partial(program.run, arrays), sweep.device)
    theirs_ms = milliseconds(partial(theirs, *inputs.values()), sweep.device)
    return Result(case.name, sweep.device, ours_ms, "torch.compile" if compiles else "PyTorch", theirs_ms)


def measure(sweep: Sweep) -> Iterator[Result]:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.backends.cuda.matmul.allow_tf32 = True
    left = [case for case in cases(sweep.device, sweep.shape) if sweep.wants(case.name)]
    threads = 1 if sweep.device == "cpu" else None
    while left and not sweep.is_over():
        wave, left = left[: sweep.jobs], left[sweep.jobs :]
        with ThreadPoolExecutor(sweep.jobs) as pool:
            programs = [pool.submit(case.graph().compile, sweep.device, threads=threads) for case in wave]
        for case, program in zip(wave, programs, strict=True):
            try:
                yield time_case(case, program.result(), sweep)
            except (InputError, DeviceError) as error:
                yield Result(case.name, sweep.device, error=str(error).splitlines()[0])
    if sweep.device == "cuda":
        torch.cuda.empty_cache()  # for the models
