"""Arithmetic that IEEE 754 defines gives NumPy's very bits, on each device."""

import operator

import numpy as np
import pytest

from headrace import Graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, of overflow and NaN

OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
EDGES = [0.0, -0.0, 1.0, -2.0, 3.0, 41.0, 0.1, 1e-45, 4e-45, -1e-39, 1e-30, 3e38, np.inf, -np.inf, np.nan]


def floats(seed):
    """Row 0 has the edges and whole numbers, and the others any bits."""
    x = np.random.default_rng(seed).integers(2**32, size=(32, 256), dtype=np.uint32).view(np.float32)
    x[0] = [*EDGES, *range(256 - len(EDGES))]
    return x


def assert_as_numpy(device, formulas, **inputs):
    """`formulas` maps a name to a function of the graph and its inputs, and the array that it should give."""
    graph = Graph()
    values = [graph.input(name, array.shape) for name, array in inputs.items()]
    for number, (build, _) in enumerate(formulas.values()):
        graph.output(f"y{number}", build(graph, *values))
    program = graph.compile(device, threads=2)
    arrays = inputs | {name: np.zeros(shape, np.float32) for name, (shape, _) in program.outputs.items()}
    if device == "cpu":
        program.run(arrays)
    else:
        torch = pytest.importorskip("torch")
        tensors = {name: torch.from_numpy(array).to(device) for name, array in arrays.items()}
        program.run(tensors)
        arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}

    def bits(array):
        return np.where(np.isnan(array), np.float32(np.nan), array).view(np.uint32)

    for number, (name, (_, expected)) in enumerate(formulas.items()):
        np.testing.assert_array_equal(bits(arrays[f"y{number}"]), bits(expected), name)


@pytest.mark.parametrize("function", OPERATORS)
def test_a_value_and_any_number(device, function):
    x, formulas = floats(1), {}
    for k in EDGES:
        formulas[f"x, {k}"] = (lambda _, x, k=k: function(x, k), function(x, np.float32(k)))
        formulas[f"{k}, x"] = (lambda _, x, k=k: function(k, x), function(np.float32(k), x))
    assert_as_numpy(device, formulas, x=x)


def test_two_values(device):
    a, b = floats(2), floats(3)
    a[1, : len(EDGES) ** 2], b[1, : len(EDGES) ** 2] = np.repeat(EDGES, len(EDGES)), EDGES * len(EDGES)
    formulas = {f.__name__: (lambda _, a, b, f=f: f(a, b), f(a, b)) for f in OPERATORS}
    assert_as_numpy(device, formulas, a=a, b=b)


def test_negation_reciprocal_and_roots(device):
    x = floats(4)
    formulas = {
        "negation": (lambda _, x: -x, -x),
        "reciprocal": (lambda graph, x: graph.unary("reciprocal", x), 1 / x),
        "sqrt": (lambda graph, x: graph.unary("sqrt", x), np.sqrt(x)),
        "rsqrt": (lambda graph, x: graph.unary("rsqrt", x), 1 / np.sqrt(x)),
    }
    assert_as_numpy(device, formulas, x=x)


@pytest.mark.parametrize("shape", [(41, 47), (328, 12), (3, 8364)])
def test_a_mean_divides_its_sum(device, shape):
    """The sums are exact in any order."""
    x = np.random.default_rng(5).integers(-50, 50, shape).astype(np.float32)
    x[0], x[:, 0] = 1, 1
    formulas = {
        f"axis {axis}": (
            lambda graph, x, axis=axis: graph.reduce("mean", x, axis),
            x.mean(axis, keepdims=True),
        )
        for axis in (0, 1)
    }
    assert_as_numpy(device, formulas, x=x)


def test_a_schedule_names_arithmetic_with_a_number_affine_or_div():
    graph = Graph()
    x = graph.input("x", (64, 64))
    graph.output("y", x / 41)
    graph.output("z", 3 / x)
    report = graph.check("h100", schedule="headrace-schedule 2\nplace affine 0:1\nplace div 1:2\n")
    assert {"affine", "div"} <= set(report.explanation.split())
