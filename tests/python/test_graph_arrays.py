"""Other libraries' arrays and streams, which programs use where they lie."""

import gc
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from headrace import Graph, InputError

only_on_a_card = pytest.mark.parametrize("device", ["cuda"], indirect=True)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def product(device, rows=4, k=64, cols=16, dtype="f32"):
    graph = Graph()
    x, w = graph.input("x", (rows, k), dtype), graph.input("w", (cols, k), dtype)
    graph.output("y", graph.linear(x, w, dtype="f32"))
    return graph.compile(device, threads=2)


def integers(*shape):
    """Their products are exact in every type."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def operands():
    return {"x": integers(4, 64), "w": integers(16, 64), "y": np.zeros((4, 16), np.float32)}


def test_numpy_arrays_may_have_any_pitch_and_start():
    x, w, around = integers(6, 30)[::2, 3:24], integers(5, 21), np.full((5, 9), 99, np.float32)
    w.flags.writeable = False
    product("cpu", 3, 21, 5).run({"x": x, "w": w, "y": around[1:4, 1:6]})
    np.testing.assert_array_equal(around, np.pad(x @ w.T, ((1, 1), (1, 3)), constant_values=99))


@pytest.mark.parametrize(("rows", "k", "cols"), [(3, 64, 16), (3, 21, 5), (130, 64, 64), (130, 72, 36)])
def test_nothing_around_a_view_is_used_or_changed(torch, device, rows, k, cols):
    def framed(values, dtype):
        frame = torch.full((len(values) + 2, 160), torch.nan, dtype=dtype, device=device)
        view = frame[1:-1, 8 : 8 + values.shape[1]]
        view.copy_(torch.from_numpy(values))
        return frame, view

    x, w = integers(rows, k), integers(cols, k)
    frame, y = framed(np.zeros((rows, cols)), torch.float32)
    arrays = {"x": framed(x, torch.bfloat16)[1], "w": framed(w, torch.bfloat16)[1], "y": y}
    product(device, rows, k, cols, "bf16").run(arrays)
    torch.testing.assert_close(frame, framed(x @ w.T, torch.float32)[0], atol=0, rtol=0, equal_nan=True)


def test_leading_axes_are_rows(torch, device):
    x, w = (torch.from_numpy(integers(*shape)).to(device) for shape in ((2, 2, 64), (16, 64)))
    y = torch.zeros(1, 2, 2, 16, device=device)
    product(device).run({"x": x, "w": torch.nn.Parameter(w), "y": y})
    assert torch.equal(y[0], x @ w.T)


def test_each_run_may_have_new_arrays(torch, device):
    """There are more sets of them than a card keeps the addresses of, and nothing waits between runs."""
    program = product(device, 1, 64, 16, "bf16")
    xs, ws = (torch.from_numpy(integers(150, rows, 64)).to(device, torch.bfloat16) for rows in (1, 16))
    ys = torch.zeros(2, 150, 1, 16, device=device)
    for y, order in zip(ys, (range(150), reversed(range(150))), strict=True):
        for i in order:
            program.run({"x": xs[i], "w": ws[i], "y": y[i]})
        assert torch.equal(y, xs.float() @ ws.float().mT)
        y.zero_()
        program.run({"x": xs[149], "w": ws[149], "y": y[149]})
        assert torch.equal(y[149], xs[149].float() @ ws[149].float().T)


def test_bound_arrays_are_shared_and_kept_until_replaced():
    program, arrays = product("cpu"), operands()
    x, w, y = arrays.values()
    program.bind({"w": w.copy(), "y": y})
    gc.collect()
    program.run({"x": x, "w": -w})
    np.testing.assert_array_equal(y, -x @ w.T)
    with pytest.raises(InputError, match="`y` is f32"):
        program.bind({"w": -w, "y": x})
    program.run({"x": x})
    np.testing.assert_array_equal(y, x @ w.T)
    program.bind({"w": w})
    w *= 2
    program.run({"x": x})
    np.testing.assert_array_equal(y, x @ w.T)


def test_outputs_may_be_columns_of_one_array():
    graph = Graph()
    x = graph.input("x", (4, 3))
    graph.output("sum", x + x)
    graph.output("square", x * x)
    both = np.zeros((4, 6), np.float32)
    program, x = graph.compile("cpu"), integers(4, 3)
    program.run({"x": x, "sum": both[:, :3], "square": both[:, 3:]})
    np.testing.assert_array_equal(both, np.hstack([x + x, x * x]))
    with pytest.raises(InputError, match="the output `square` overlaps `sum`"):
        program.run({"x": x, "sum": both[:, :3], "square": both[:, 2:5]})


def test_threads_take_turns():
    program, (x, w, _) = product("cpu"), operands().values()
    ys = np.zeros((20, 4, 16), np.float32)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: program.run({"x": x * i, "w": w, "y": ys[i]}), range(20)))
    np.testing.assert_array_equal(ys, [i * x @ w.T for i in range(20)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a: a | {"x": a["x"][:3]}, "`x` is f32 [3, 64]; expected f32 [4, 64]"),
        (lambda a: a | {"x": a["x"].reshape(8, 32)}, "`x` is f32 [8, 32]; expected f32 [4, 64]"),
        (lambda a: a | {"w": a["w"].astype(np.float64)}, "`w` is f64 [16, 64]; expected f32 [16, 64]"),
        (lambda a: a | {"w": np.asfortranarray(a["w"])}, "`w` has the strides [1, 16]; expected rows that"),
        (lambda a: a | {"w": a["w"][::-1]}, "`w` has the strides [-64, 1]"),
        (lambda a: a | {"x": np.broadcast_to(a["x"][0], (4, 64))}, "`x` has the strides [0, 1]"),
        (lambda a: a | {"x": integers(2, 3, 64)[:, :2]}, "`x` has the strides [192, 64, 1]"),
        (
            lambda a: a | {"x": np.ndarray((4, 64), "f4", bytearray(1025), 1)},
            "expected a multiple of 4 bytes",
        ),
        (
            lambda a: a | {"x": a["x"].tolist()},
            "`x`, of type list, cannot be shared through DLPack; expected",
        ),
        (lambda a: a | {"x": None}, "`x`, of type NoneType"),
        (lambda a: a | {"y": np.broadcast_to(a["y"], (4, 16))}, "the output `y` is read-only"),
        (lambda a: a | {"y": a["x"][:, 8:24]}, "the output `y` overlaps `x`; expected memory of its own"),
        (lambda a: a | {"z": a["y"]}, "the graph has no input or output `z`; expected one of w, x, y"),
        (lambda a: {"x": a["x"], "y": a["y"]}, "`w` has no array; expected one of f32 [16, 64]"),
    ],
)
def test_a_wrong_array_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=re.escape(message)):
        product("cpu").run(change(operands()))


def placed(torch, device):
    return {name: torch.from_numpy(array).to(device) for name, array in operands().items()}


@only_on_a_card
def test_what_a_card_cannot_address_is_refused_by_name(torch, device):
    program, arrays = product(device), placed(torch, device)
    with pytest.raises(InputError, match=f"`x` is on {device}; expected cpu"):
        product("cpu").run(operands() | {"x": arrays["x"]})
    for x, message in (
        (integers(4, 64), f"`x` is on cpu; expected {device}"),
        (torch.zeros(4, 68, device=device)[:, 1:65], "`x` starts at .*; expected a multiple of 16 bytes"),
        (
            torch.zeros(4, 65, device=device)[:, :64],
            "`x` has rows 260 bytes apart; expected a multiple of 16",
        ),
    ):
        with pytest.raises(InputError, match=message):
            program.run(arrays | {"x": x})
    with pytest.raises(InputError, match="`w` has 1000 columns; expected a multiple of 64"):
        product(device, 1, 1000, 1024, "bf16")
    program.run(arrays)
    assert torch.equal(arrays["y"], arrays["x"] @ arrays["w"].T)


@pytest.mark.parametrize("explicit", [False, True])
@only_on_a_card
def test_a_run_takes_its_turn_in_the_callers_stream(torch, device, explicit):
    """The stream is held up, so a run in any other would see x too soon, and a wait would end the hold."""
    program, arrays = product(device), placed(torch, device)
    expected = 4 * arrays["x"] @ arrays["w"].T
    program.run(arrays)
    arrays["x"] *= 2  # the first use of a kernel waits for the device
    fresh = arrays | {"y": torch.zeros_like(arrays["y"])}
    stream = torch.cuda.Stream(device)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(2_000_000_000)
        arrays["x"] *= 2
        if not explicit:
            program.run(fresh)
    if explicit:
        program.run(fresh, stream=stream)
    assert not stream.query()
    program.run(arrays)  # in the default stream, and after the run before it
    assert torch.equal(arrays["y"], expected)
    assert torch.equal(fresh["y"], expected)


def two_products(device):
    graph = Graph()
    x, w = graph.input("x", (1, 1024), "bf16"), graph.input("w", (1024, 1024), "bf16")
    graph.output("y", graph.linear(graph.linear(x, w), w))
    return graph.compile(device)


def rotation(torch, device):
    """A row, and weights that move it on by one column."""
    row = torch.arange(1024, device=device).remainder(251).bfloat16()
    return row, torch.eye(1024, dtype=torch.bfloat16, device=device).roll(1, 0)


@only_on_a_card
def test_a_run_sees_what_the_kernel_just_ahead_wrote(torch, device):
    """All is queued behind a hold, so that each kernel starts as early as it can."""
    programs, (first, w) = [two_products(device) for _ in range(2)], rotation(torch, device)
    rows = [first.clone(), torch.empty_like(first)]
    for hold in (0, 100_000_000):
        torch.cuda._sleep(hold)
        for turn in range(200):
            programs[turn % 2].run({"x": rows[turn % 2], "w": w, "y": rows[1 - turn % 2]})
            if turn % 4 == 0:
                w.copy_(w.roll(1, 0))
    moved = 2 * sum(1 + (turn + 3) // 4 for turn in range(400))
    assert torch.equal(rows[0], first.roll(moved))


@only_on_a_card
def test_programs_in_streams_of_different_priority_do_not_starve_each_other(torch, device):
    row, w = rotation(torch, device)
    streams = [torch.cuda.Stream(device, priority) for priority in (0, -1)]
    programs, results = [two_products(device) for _ in streams], [torch.zeros_like(row) for _ in streams]
    torch.cuda.synchronize()
    for _ in range(300):
        for program, stream, y in zip(programs, streams, results, strict=True):
            program.run({"x": row, "w": w, "y": y}, stream=stream)
    for program, y in zip(programs, results, strict=True):
        program.wait()
        assert torch.equal(y, row.roll(2))


@only_on_a_card
def test_a_run_outwaits_another_streams_kernel(torch, device):
    """That one holds an SM for longer than a stall may last."""
    program, (row, w) = two_products(device), rotation(torch, device)
    arrays = {"x": row, "w": w, "y": torch.zeros_like(row)}
    program.run(arrays)
    arrays["y"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream(device)):
        torch.cuda._sleep(42_000_000_000)
    program.run(arrays)
    program.wait()
    assert torch.equal(arrays["y"], row.roll(2))


def test_a_bound_parameter_outlasts_a_conversion_of_its_module(torch, device):
    program, arrays = product(device), placed(torch, device)
    module = torch.nn.ParameterDict({"w": arrays.pop("w").clone()})
    expected = arrays["x"] @ module["w"].T
    program.bind({"w": module["w"]})
    module.double()
    _reused = [torch.full((16, 64), torch.nan, device=device) for _ in range(8)]
    program.run(arrays)
    assert torch.equal(arrays["y"], expected)


def test_a_value_combines_with_a_numpy_number_but_not_an_array():
    x = Graph().input("x", (2, 8))
    assert (np.float32(2) * x * np.float32(2)).shape == (2, 8)
    for product_of in (lambda array: x * array, lambda array: array * x):
        with pytest.raises(TypeError):
            product_of(np.ones((2, 8), np.float32))


def test_any_producer_of_dlpack_will_do(torch, device):
    class Foreign:
        def __init__(self, tensor):
            self.tensor = tensor

        def __dlpack_device__(self):
            return self.tensor.__dlpack_device__()

        def __dlpack__(self, **options):
            return self.tensor.__dlpack__(**options)

    arrays = placed(torch, device)
    product(device).run({name: Foreign(array) for name, array in arrays.items()})
    assert torch.equal(arrays["y"], arrays["x"] @ arrays["w"].T)


@only_on_a_card
def test_cupy_arrays_run_in_its_current_stream(device):
    cupy = pytest.importorskip("cupy")
    x, w, _ = operands().values()
    with cupy.cuda.Stream(non_blocking=True):
        arrays = {name: cupy.asarray(array) for name, array in operands().items()}
        program = product(device)
        program.run(arrays)
        np.testing.assert_array_equal(arrays["y"].get(), x @ w.T)
