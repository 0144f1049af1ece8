"""Large matrices of bf16, for which a GPU's handlers have quicker forms."""

import pytest

from headrace import Graph
from test_graph import assert_close, compute

torch = pytest.importorskip("torch")


def every_value():
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).view(128, 512)


def assert_rounded(actual, exact, ulps=0):
    expected = exact.bfloat16()
    assert torch.equal(actual.isnan(), expected.isnan())
    apart = (actual.view(torch.int16).int() - expected.view(torch.int16).int()).abs()
    assert apart[~expected.isnan()].max() <= ulps


@pytest.mark.parametrize(("name", "ulps"), [("sqrt", 0), ("rsqrt", 0), ("reciprocal", 0), ("log", 1)])
def test_a_function_of_every_value(device, name, ulps):
    x = every_value()
    actual = compute(device, lambda graph, x: graph.unary(name, x), x=x)
    assert_rounded(actual, getattr(torch, name)(x.double()), ulps)


@pytest.mark.parametrize("name", ["add", "mul", "div"])
def test_arithmetic_on_every_value_is_rounded_once(device, name):
    """The second operand has every significand, and the results stay clear of the subnormals' ties."""
    a = every_value()[:, :500].repeat(1, 2)
    a[a.abs() < 2**-120] = 0
    b = (torch.arange(128, 256) / 128).bfloat16()[:, None].repeat(1, 1000)
    b[:, 500:] = -b[:, 500:].flip(0)
    actual = compute(device, lambda graph, a, b: graph.binary(name, a, b), a=a, b=b)
    assert_rounded(actual, getattr(torch, name)(a.float(), b.float()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_argmax_of_long_rows_with_ties_and_nans(device, dtype):
    x = torch.randint(-200, 200, (40, 2600), generator=torch.Generator().manual_seed(0)).to(dtype)
    x[0], x[1, [700, 2590]], x[2, 2599], x[3] = -torch.inf, torch.nan, 256, -0.0
    x[3, 900] = 0
    graph = Graph()
    graph.output("y", graph.apply("argmax", [graph.input("x", x.shape, dtype)]))
    program, y = graph.compile(device, threads=2), torch.zeros(40, dtype=torch.int32, device=device)
    program.run({"x": x.to(device), "y": y})
    assert y.tolist() == x.argmax(1).tolist()


@pytest.mark.parametrize("shape", [(3, 4096), (700, 1000), (1500, 4104)])
def test_a_norm_an_activation_and_a_sum(device, shape):
    torch.manual_seed(0)
    x, y = (torch.randn(2, *shape) + 3).bfloat16()
    weight, bias = torch.randn(2, 1, shape[1]).bfloat16()
    normed = torch.nn.functional.layer_norm(x.float(), shape[1:], weight[0].float(), bias[0].float())
    actual = compute(
        device,
        lambda graph, x, y, w, b: graph.unary("gelu", graph.layer_norm(x, w, b, 1e-5)) + y,
        x=x,
        z=y,
        w=weight,
        b=bias,
    )
    assert_close(actual, torch.nn.functional.gelu(normed) + y, 2e-2)
