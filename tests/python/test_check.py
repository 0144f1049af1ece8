"""headrace check, and the check that compile and exec make."""

from pathlib import Path

import numpy as np
import pytest

from command import finish, headrace, refusal, start

EXAMPLE = Path(__file__).parents[2] / "examples" / "square_rows.uops"

PICK = """headrace-program 1
arena_bytes 64
input x f32[4, 4]
input row i32[1, 1]
output y f32[1, 4]
require range row[:, :] from 0 to 2
core 0
memory
  load x[0:1, :] to=f32@0 index=row[0] after=1 send
  store y[:, :] from=f32@0 recv
compute 0
  copy out=f32@0 a=f32@0 rows=1 cols=4 recv send
"""


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pick(row):
    np.save("x.npy", np.arange(16).reshape(4, 4))
    np.save("row.npy", np.array([row]))
    return "exec", "p", "-i", "x=x.npy", "-i", "row=row.npy", "-o", "y=y.npy", "--device", "cpu"


def test_the_example_passes():
    assert "no graph" in headrace("check", EXAMPLE).stdout


def test_a_compiled_step_passes_until_it_loses_a_wait(model):
    headrace("compile", model, "--target", "h100", "--sms", 3, "-o", "p")
    assert "computes its graph" in headrace("check", "p").stdout

    lines = Path("p").read_text().splitlines()
    number = next(i for i, line in enumerate(lines) if "wait=logits.written" in line)
    lines[number] = lines[number].replace("wait=logits.written", "")
    Path("p").write_text("\n".join(lines))
    result = finish(start("check", "p"))
    assert result.returncode == 1
    assert result.stdout.startswith("p: race: nothing orders these two at logits[")
    assert f"p:{number + 1}: core " in result.stdout
    assert "for `logits`" in result.stdout


def test_a_malformed_file_is_refused_with_its_line():
    Path("p").write_text(PICK.replace("to 2", "to"))
    assert "p:6: expected a number" in refusal("check", "p")
    assert "absent: cannot read" in refusal("check", "absent")


def test_exec_launches_nothing_that_is_refused():
    Path("p").write_text(PICK.replace("after=1", ""))
    result = finish(start(*pick(1)))
    assert result.returncode == 1
    assert "race" in result.stderr
    assert "p:9:" in result.stderr
    assert "device:" not in result.stderr
    assert not Path("y.npy").exists()

    headrace(*pick(1), "--no-check")  # the race takes a second step
    np.testing.assert_array_equal(np.load("y.npy"), [[4, 5, 6, 7]])


def test_exec_holds_tables_to_their_preconditions():
    Path("p").write_text(PICK)
    assert "row[0, 0] is 3, which breaks `require range" in refusal(*pick(3))
    headrace(*pick(2))
    np.testing.assert_array_equal(np.load("y.npy"), [[8, 9, 10, 11]])
