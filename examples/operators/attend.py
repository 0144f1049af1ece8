"""attend.py MODULE: decodes with linear attention, and checks that against a sum over all tokens."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import headrace

HEADS, KEYS, VALUES, STEPS, DECAY = 4, 72, 64, 6, 0.9
SHAPES = {"state": (HEADS, (KEYS + 1) * VALUES), "q": (HEADS, KEYS), "k": (HEADS, KEYS), "v": (HEADS, VALUES)}

headrace.load_operators(sys.argv[1])
headrace.check_operator("linear_attention", [(shape, "f32") for shape in SHAPES.values()], {"decay": DECAY})

graph = headrace.Graph()
state, q, k, v = (graph.input(name, shape) for name, shape in SHAPES.items())
graph.output("next", graph.apply("linear_attention", [state, q, graph.unary("relu", k), v], {"decay": DECAY}))
program = graph.compile("cpu", trace=True)

random = np.random.default_rng(1)
qs, ks, vs = (random.standard_normal((STEPS, *SHAPES[name]), np.float32) for name in "qkv")
states = np.zeros((2, *SHAPES["state"]), np.float32)
for step in range(STEPS):
    before, after = states[step % 2], states[1 - step % 2]
    program.run({"state": before, "q": qs[step], "k": ks[step], "v": vs[step], "next": after})

    decays = DECAY ** np.arange(step, -1, -1)
    expected = np.einsum("t,hk,thk,thv->hv", decays, qs[step], ks[: step + 1].clip(0), vs[: step + 1])
    np.testing.assert_allclose(after[:, -VALUES:], expected, atol=1e-4)

text, trace = program.report().program, program.trace()
assert "apply linear_attention" in text
assert "linear_attention" in trace
print(f"{STEPS} steps agree with attention over all earlier tokens")

# The command line knows the operator too, given its module.
with tempfile.TemporaryDirectory() as folder:
    for command, content in (("check", text), ("trace", trace)):
        file = Path(folder, command)
        file.write_text(content)
        subprocess.run(
            [sys.executable, "-m", "headrace", command, file, "--operators", sys.argv[1]], check=True
        )
