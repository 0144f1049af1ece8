"""`headrace bench overlap`. Only the simulation's figures are asserted, since they come from no clock."""

import json

from command import headrace, refusal

POLICIES = ["stages", "pair", "shares", "queues", "ready", "auto"]


def test_every_way_is_timed_and_the_trace_has_both_streams(tmp_path, device):
    trace = tmp_path / "trace.json"
    result = headrace("bench", "overlap", "--json", f"--trace={trace}", f"--device={device}")
    figures = json.loads(result.stdout)
    assert not figures["simulated"]
    assert list(figures["contests"]) == ["gemm+softmax", "gemm+stream", "branches", "all three", "overhead"]
    for contest in figures["contests"].values():
        assert list(contest["ways"]) == ["back to back", *["two streams"] * (device != "cpu"), *POLICIES]
    assert all(0 < each["short_us"] <= each["step_us"] for each in figures["latencies"].values())
    assert figures["both_busy"] > 0 or device == "cpu"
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
