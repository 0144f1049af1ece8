"""--trace and headrace trace."""

import gzip
import json
import re
from collections import defaultdict
from xml.etree import ElementTree

import pytest

from checkpoints import LAYERS, write_model
from command import headrace, refusal, run_json

COPY = """headrace-program 1
arena_bytes 32
output x f32[1, 4]
output y f32[1, 4]
core 0
memory
  load x[:, :] to=f32@0 after=1 send
  store y[:, :] from=f32@16 recv
compute 0
  copy out=f32@16 a=f32@0 rows=1 cols=4 recv send
"""
PROMPT = ("--ids", "1,2,3", "-n", 5, "--temperature", 0, "--ignore-eos")


@pytest.fixture(scope="module")
def traced(tmp_path_factory, device):
    """The model, its answer, and the trace of that."""
    folder = tmp_path_factory.mktemp("trace")
    model, path = write_model(folder / "model"), folder / "step.json"
    return model, run_json(model, *PROMPT, "--device", device, "--threads", 2, "--trace", path), path


def test_a_traced_run_gives_the_same_answer_and_its_last_step(traced, device):
    model, answer, path = traced
    assert answer == run_json(model, *PROMPT, "--device", device, "--threads", 2)
    metadata = json.loads(path.read_text())["metadata"]
    assert (metadata["version"], metadata["step"], metadata["truncated"]) == (1, 3, False)


def test_slices_do_not_overlap_and_each_arrow_joins_two(traced):
    slices, arrows = defaultdict(list), defaultdict(dict)
    for event in json.loads(traced[2].read_text())["traceEvents"]:
        track = event["pid"], event["tid"]
        if event["ph"] == "X":
            begin = round(1000 * event["ts"])
            assert begin >= (slices[track][-1][1] if slices[track] else 0)
            assert event["args"]["issue"] <= event["args"]["ready"] <= event["args"]["finish"]
            slices[track].append((begin, begin + round(1000 * event["dur"]), event["name"]))
        elif event["ph"] != "M":
            time = round(1000 * event["ts"])
            names = [name for begin, end, name in slices[track] if begin <= time <= end]
            arrows[event["id"]][event["ph"]] = time, names[-1]
    assert all(ends["s"][0] <= ends["f"][0] for ends in arrows.values())
    # The device's costs decide between a handoff and a counter.
    joined = {tuple(ends[end][1].replace(".handoff", "") for end in "sf") for ends in arrows.values()}
    assert ("load.tiles up_weight", "matvec up_weight") in joined
    assert ("swiglu", "store hidden") in joined
    assert ("store hidden", "load hidden") in joined


def test_the_critical_path_is_the_whole_step(traced):
    report = headrace("trace", traced[2]).stdout
    step = re.search(r"^step +([0-9.]+) µs", report, re.MULTILINE)[1]
    assert re.search(rf"^  all +{step} +100%", report, re.MULTILINE)
    assert re.search(r"^  residual .* hidden \d+%", report, re.MULTILINE)


def test_draws_the_step_or_a_part(traced, tmp_path):
    def words(*flags):
        headrace("trace", traced[2], "--svg", tmp_path / "step.svg", *flags)
        return [text.text for text in ElementTree.parse(tmp_path / "step.svg").findall(".//{*}text")]

    def last(uop):
        events = json.loads(traced[2].read_text())["traceEvents"]
        slices = (event for event in events if event["ph"] == "X" and event["name"].split()[0] == uop)
        return max(slices, key=lambda event: event["ts"])

    def must_show(event, caption):
        """A thread that is held up stretches the picture, and what is then under a pixel is left out."""
        return {event["cat"]} if event["dur"] > float(caption.split()[0]) / 400 else set()

    swiglu, sample = last("swiglu"), last("sample")
    for event, operator in ((swiglu, "hidden"), (sample, "sampled")):
        assert operator in words("--window", f"{event['ts']}:{event['ts'] + event['dur']}")
    step, layer = words(), words("--layers", f"{LAYERS - 1}:{LAYERS}")
    assert {"core 0", "waiting"} | must_show(swiglu, step[0]) | must_show(sample, step[0]) <= set(step)
    assert must_show(swiglu, layer[0]) <= set(layer)
    assert 0 < float(layer[0].split()[0]) < float(step[0].split()[0])
    assert words("--window", "1:2.5")[0].startswith("1.5 µs of a step")


def test_bench_compresses_a_trace(model, tmp_path, device):
    path = tmp_path / "step.json.gz"
    headrace("bench", "decode", model, "--batch", 2, "--context", 1, "--device", device, "--trace", path)
    # The last of 128. They are numbered from 0 again if the warm-up runs out of time and is cancelled.
    assert json.loads(gzip.decompress(path.read_bytes()))["metadata"]["step"] >= 127
    assert "Critical path" in headrace("trace", path).stdout


def test_exec_traces_its_last_step(tmp_path, device):
    (tmp_path / "p.uops").write_text(COPY)
    headrace("exec", tmp_path / "p.uops", "--steps", 3, "--device", device, "--trace", tmp_path / "t.json")
    assert "number 2 on 1 core of" in headrace("trace", tmp_path / "t.json").stdout


def test_a_trace_needs_a_place_and_a_step(model, tmp_path):
    assert "cannot write" in refusal("run", model, *PROMPT, "--trace", tmp_path / "none" / "t.json")
    assert "no step ran" in refusal("run", model, *PROMPT, "--max-context", 3, "--trace", tmp_path / "t.json")
    assert not (tmp_path / "t.json").exists()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda content: content[:-100], "damaged or cut short"),
        (lambda content: gzip.compress(content)[:-100], "damaged or cut short"),
        (lambda content: content.replace(b'"version":1', b'"version":9'), "version 9"),
        (lambda _: b'{"traceEvents": []}', "not a Headrace trace"),
        (lambda _: b"\x0a\xff\x00", "not a Headrace trace"),
    ],
)
def test_refuses_a_damaged_or_foreign_file(traced, tmp_path, damage, cause):
    (path := tmp_path / "bad.json").write_bytes(damage(traced[2].read_bytes()))
    message = refusal("trace", path)
    assert f"{path}: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--layers 0:1", "need --svg"),
        ("--svg OUT --layers 2:1", "FROM below TO"),
        ("--svg OUT --layers 0:99", f"has {LAYERS} layers"),
        ("--svg OUT --window 1e11:1e12", "nothing to draw"),
        ("--svg TRACE", "would overwrite the trace"),
    ],
)
def test_refuses_what_it_cannot_draw(traced, tmp_path, flags, cause):
    paths = {"OUT": tmp_path / "step.svg", "TRACE": traced[2]}
    assert cause in refusal("trace", traced[2], *(paths.get(flag, flag) for flag in flags.split()))
    assert not paths["OUT"].exists()
