"""all_reduce.py MODULE: two CPU devices sum their matrices, with nothing between them but `exchange`."""

import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import headrace

SHAPE, STEPS = (40, 100), 10

headrace.load_operators(sys.argv[1])

graph = headrace.Graph()
x = graph.input("x", SHAPE)
boxes = [graph.input(name, SHAPE, "i32") for name in ("outbox", "inbox")]
graph.output("y", x + graph.apply("exchange", [x, *boxes]))

xs = np.random.default_rng(1).standard_normal((2, STEPS, *SHAPE), np.float32)
ys = np.empty_like(xs)
inboxes = np.zeros((2, *SHAPE), np.int32)
programs = [graph.compile("cpu", threads=2) for _ in range(2)]


def run(rank: int) -> None:
    programs[rank].bind({"inbox": inboxes[rank], "outbox": inboxes[1 - rank]})
    for step in range(STEPS):
        programs[rank].run({"x": xs[rank, step], "y": ys[rank, step]})


with ThreadPoolExecutor(2) as pool:
    list(pool.map(run, range(2)))

np.testing.assert_array_equal(ys, [xs[0] + xs[1]] * 2)
print(f"both devices had the sum in {STEPS} steps")
