"""Runs that are captured in a CUDA graph, and replayed."""

import pytest

from headrace import DeviceError, Graph, InputError

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.parametrize("device", ["cuda"], indirect=True)

WIDTH = 1024


def captured(*runs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for program, arrays in runs:
            program.run(arrays)
    return graph


def rotation(device, rows):
    """A program that moves each row on by two columns, and rows for it."""
    graph = Graph()
    x, w = graph.input("x", (rows, WIDTH), "bf16"), graph.input("w", (WIDTH, WIDTH), "bf16")
    graph.output("y", graph.linear(graph.linear(x, w), w))
    program = graph.compile(device)
    program.bind({"w": torch.eye(WIDTH, dtype=torch.bfloat16, device=device).roll(1, 0)})
    return program, torch.arange(rows * WIDTH, device=device).remainder(251).bfloat16().view(rows, WIDTH)


def running_sum(device, **options):
    """Its rows are ragged, so a run has copies around its kernel."""
    graph = Graph()
    rows = graph.gather(graph.input("table", (5, 7)), graph.input("ids", (2, 1), "i32"))
    before = graph.state("total", (2, 7))
    total = before + rows
    graph.feed(before, total)
    graph.output("sum", total)
    arrays = {
        "table": torch.arange(35.0, device=device).view(5, 7),
        "ids": torch.tensor([4, 1], dtype=torch.int32, device=device),
        "sum": torch.zeros(2, 7, device=device),
    }
    return graph.compile(device, **options), arrays, arrays["table"][[4, 1]]


@pytest.mark.parametrize("rows", [1, 24, 300])
def test_replays_and_ordinary_runs_take_turns(device, rows):
    program, first = rotation(device, rows)
    a, b, c = first.clone(), torch.empty_like(first), torch.empty_like(first)
    graph = captured(*((program, {"x": x, "y": y}) for x, y in ((a, b), (b, c), (c, a))))
    assert torch.equal(a, first)
    for turn in range(100):
        graph.replay()
        if turn % 3 == 0:
            program.run({"x": a, "y": c})
            a.copy_(c)
    program.wait()
    assert torch.equal(a, first.roll(2 * (300 + 34), 1))


def test_a_capture_keeps_its_arrays_however_many_others_follow(device):
    program, x = rotation(device, 1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = torch.empty_like(x)
        program.run({"x": x * 2, "y": y})
        y += y
    for other in torch.empty(150, *x.shape, dtype=x.dtype, device=device):
        program.run({"x": x, "y": other})
    x.neg_()
    graph.replay()
    assert torch.equal(y, 4 * x.roll(2, 1))


def test_replays_share_the_state_with_ordinary_runs(device):
    program, arrays, rows = running_sum(device)
    program.run(arrays)
    graph = captured((program, arrays))
    for earlier in (1, 0):
        for count, step in enumerate([graph.replay] * 3 + [lambda: program.run(arrays), graph.replay], 1):
            step()
            assert torch.equal(arrays["sum"], (earlier + count) * rows)
        program.reset()


def test_a_failed_replay_is_reported_and_leaves_the_program_as_new(device):
    program, arrays, rows = running_sum(device)
    graph = captured((program, arrays))
    graph.replay()
    arrays["ids"] += 1
    torch.cuda._sleep(100_000_000)
    graph.replay()
    graph.replay()
    with pytest.raises(DeviceError, match="table"):
        program.wait()
    arrays["ids"] -= 1
    graph.replay()
    assert torch.equal(arrays["sum"], rows)


def test_a_refused_array_does_not_end_the_capture(device):
    program, x = rotation(device, 1)
    y, shifted = torch.zeros_like(x), x.repeat(1, 2)[:, 1 : WIDTH + 1]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(InputError, match="`x` starts at"):
            program.run({"x": shifted, "y": y})
        program.run({"x": x, "y": y})
    graph.replay()
    assert torch.equal(y, x.roll(2, 1))


def test_the_latest_replay_is_traced(device):
    program, arrays, _ = running_sum(device, trace=True)
    graph = captured((program, arrays))
    graph.replay()
    graph.replay()
    assert "gather" in program.trace()
