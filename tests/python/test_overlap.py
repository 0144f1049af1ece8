"""`headrace bench overlap`. Only the simulation's figures are asserted, since they come from no clock."""

import itertools
import json
from collections import defaultdict

import pytest

from command import headrace, refusal

POLICIES = ["stages", "pair", "shares", "queues", "ready", "auto"]


def both_busy_in(trace):
    """The share of the cores' time in which a slice of one compute stream overlaps a slice of the other."""
    events = json.loads(trace.read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    slices = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            slices[event["pid"], tracks[event["tid"]]].append((event["ts"], event["ts"] + event["dur"]))
    cores = {core for core, _ in slices}
    length = max(end for track in slices.values() for _, end in track)
    pairs = [
        pair
        for core in cores
        for pair in itertools.product(slices[core, "compute stream 0"], slices[core, "compute stream 1"])
    ]
    assert pairs, "some core runs both jobs"
    both = sum(max(min(a[1], b[1]) - max(a[0], b[0]), 0) for a, b in pairs)
    return both / (length * len(cores))


def test_every_way_is_timed_and_the_trace_has_both_streams(tmp_path, device):
    trace = tmp_path / "trace.json"
    result = headrace("bench", "overlap", "--json", f"--trace={trace}", f"--device={device}")
    figures = json.loads(result.stdout)
    assert not figures["simulated"]
    assert list(figures["contests"]) == ["gemm+softmax", "gemm+stream", "branches", "all three", "overhead"]
    for contest in figures["contests"].values():
        assert list(contest["ways"]) == ["back to back", *["two streams"] * (device != "cpu"), *POLICIES]
    assert all(0 < each["short_us"] <= each["step_us"] for each in figures["latencies"].values())
    assert figures["both_busy"] == pytest.approx(both_busy_in(trace))
    if device != "cpu":  # the streams of a CPU core take turns on one thread
        assert figures["both_busy"] > 0
    assert "streams 2" in trace.read_text()
    assert "softmax.y" in headrace("trace", trace).stdout


def test_the_npu_is_simulated_and_says_so():
    text = headrace("bench", "overlap", "--simulate").stdout
    assert text.startswith("Simulated for the description npu; nothing was measured.")
    assert "pair, split with" in text


def test_the_default_policy_gains_on_the_simulated_npu():
    contests = json.loads(headrace("bench", "overlap", "--simulate", "--json").stdout)["contests"]
    for contest in contests.values():
        assert 1.15 * contest["ways"]["auto"]["us"] < contest["ways"]["back to back"]["us"]
    three = contests["all three"]["ways"]
    assert three["shares"]["us"] < three["pair"]["us"]
    assert "KiB for vector work, cores " in three["shares"]["sharing"]


def test_a_bad_description_is_refused(tmp_path):
    (tmp_path / "bad").write_text("headrace-machine 4\ncores 0\n")
    assert "bad:2: `cores` has 0" in refusal("bench", "overlap", "--simulate", tmp_path / "bad")
