"""A file of each released format still opens.

The files in data/released are as the first release wrote or read them. They stand for what users have
kept, so never write them again.
"""

import re
from pathlib import Path

import numpy as np

from command import headrace

FILES = Path(__file__).parents[1] / "data" / "released"

ROPE = """headrace-program 1
arena_bytes 256
input x f32[1, 16]
input position i32[1, 1]
input frequencies f32[1, 8]
output y f32[1, 16]
core 0
memory
  load x[:, :] to=f32@0 after=1 send
  load position[:, :] to=i32@64 after=1 send
  load frequencies[:, :] to=f32@96 after=1 send
  store y[:, :] from=f32@128 recv
compute 0
  rope out=f32@128 x=f32@0 positions=i32@64 frequencies=f32@96 rows=1 cols=16 head=16 recv=3 send
"""


def test_a_compiled_step_still_computes_its_graph():
    assert (FILES / "decode_step.uops").read_text().startswith("headrace-program 5\n")
    assert "it computes its graph" in headrace("check", FILES / "decode_step.uops").stdout


def test_a_trace_gives_the_figures_that_it_gave():
    lines = [
        " ".join(line.split()) for line in headrace("trace", FILES / "trace.json.gz").stdout.splitlines()
    ]
    assert "step 259.6 µs, number 255 on 2 cores of cpu, AMD EPYC" in lines
    assert any(line.startswith("q 71.2 27%") for line in lines)


def explain(model, *flags):
    return headrace("compile", model, "--target=h100", "--explain", *flags).stdout


def test_a_description_keeps_its_costs(model, tmp_path):
    text = (FILES / "cpu.machine").read_text()
    assert text.startswith("headrace-machine 4\n")
    (tmp_path / "slow.machine").write_text(re.sub(r"memory_rate .*", "memory_rate 0.001", text))
    machines = (FILES / "cpu.machine", tmp_path / "slow.machine")
    assert len({explain(model), *(explain(model, "--machine", machine) for machine in machines)}) == 3


def test_a_schedule_still_steers(model):
    assert (FILES / "chunk.schedule").read_text().startswith("headrace-schedule 2\n")
    assert explain(model, "--tokens=256", "--schedule", FILES / "chunk.schedule") != explain(
        model, "--tokens=256"
    )


def test_rope_still_pairs_the_halves_of_a_head(tmp_path, device):
    x, frequencies = np.arange(16.0), 0.5 ** np.arange(8)
    arrays = {"x": [x], "position": [[3]], "frequencies": [frequencies]}
    for name, array in arrays.items():
        np.save(tmp_path / f"{name}.npy", array)
    (tmp_path / "rope.uops").write_text(ROPE)
    inputs = [f"--input={name}={name}.npy" for name in arrays]
    headrace("exec", "rope.uops", *inputs, "-o", "y=y.npy", "--device", device, cwd=tmp_path)
    turned = (x[:8] + 1j * x[8:]) * np.exp(3j * frequencies)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy")[0], [*turned.real, *turned.imag], atol=1e-3)
