"""The commands for products, attention and prompts: their benchmarks, schedules and tuning."""

import json
from pathlib import Path

import pytest

from command import headrace, refusal

EXAMPLE = Path(__file__).parents[2] / "examples" / "gemm.schedule"


def bench(*arguments, **options):
    return json.loads(headrace("bench", *arguments, "--json", **options).stdout)


def schedule(folder, *rewrites):
    (path := folder / "own.schedule").write_text("\n".join(["headrace-schedule 1", *rewrites]))
    return path


@pytest.mark.parametrize(("rows", "dtype"), [(130, "bf16"), (1, "bf16"), (3, "tf32")])
def test_a_products_rate_is_its_work_over_its_time(device, rows, dtype):
    figures = bench("gemm", "--shape", f"{rows},300,200", "--dtype", dtype, "--device", device)
    assert figures["tflops"] * figures["ms"] * 1e9 == pytest.approx(2 * rows * 300 * 200)
    assert (figures["shape"], figures["dtype"], figures["tuned"]) == ([rows, 300, 200], dtype, False)


def test_attention_counts_only_the_keys_that_a_query_sees(device, tmp_path):
    trace = tmp_path / "trace.json"
    figures = bench("attention", "--tokens", 40, "--cached", 7, "--device", device, "--trace", trace)
    assert figures["tflops"] * figures["ms"] * 1e9 == pytest.approx(4 * 32 * 128 * 40 * (7 + 20))
    assert "attended" in headrace("trace", trace).stdout


def test_a_prompt_goes_in_chunks(model, device, tmp_path):
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 1024}
    (model / "config.json").write_text(json.dumps(config))
    trace = tmp_path / "trace.json"
    figures = bench("prefill", model, "--tokens", 256, "--device", device, "--trace", trace)
    assert (figures["tokens"], figures["chunks"]) == (256, [256])
    assert figures["ms"] > 0
    assert "matmul" in headrace("trace", trace).stdout
    assert "1025" in refusal("bench", "prefill", model, "--tokens", 1025)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("bench gemm --shape 4,4", "M,N,K"),
        ("bench gemm --shape 4,0,4", "from 1"),
        ("bench gemm --shape 4,4,999999", "262144"),
        ("bench gemm --shape 4,4,4 --dtype fp8", "fp8"),
        ("bench gemm --shape 4,4,4 --schedule nowhere", "nowhere"),
        ("bench attention --tokens 100000", "65536"),
        ("tune", "either --shape"),
        ("tune --shape 4,4,4 --tokens 128", "either --shape"),
        ("tune --shape 4,4,4", "nothing to tune"),
    ],
)
def test_bad_requests_are_refused(arguments, cause):
    assert cause in refusal(*arguments.split(), "--device", "cpu")


def test_a_schedule_steers_a_models_chunk(model, tmp_path):
    flags = ("compile", model, "--target", "h100", "--tokens", 256, "-o", output := tmp_path / "chunk.uops")
    headrace(*flags, "--schedule", schedule(tmp_path, "slots 8", "pipeline down_product 2"))
    assert "\nslots 8\n" in output.read_text()
    assert " async hold" in output.read_text()
    headrace("check", output)

    message = refusal(*flags, "--schedule", schedule(tmp_path, "slots 8", "split_k down_product 5"))
    assert "own.schedule:3: `split_k down_product 5`: `down_product` cannot be cut so" in message
    assert "128 or 256" in refusal("compile", model, "--target", "h100", "--tokens", 100, "--explain")


def test_no_rewrite_is_lost_where_products_are_fused(model, tmp_path):
    flags = ("compile", model, "--target=h100", "--tokens=256", "--dump-after=encode", "--schedule")

    def is_fused(*rewrites):
        return " gated" in headrace(*flags, schedule(tmp_path, *rewrites)).stdout

    assert is_fused("pipeline gate_product 2")
    assert is_fused("pipeline gate_product 2", "pipeline up_product 2")
    assert is_fused("fuse up_product")
    assert not is_fused("pipeline gate_product 2", "pipeline up_product 1")
    assert "cannot have cores" in refusal(*flags, schedule(tmp_path, "place up_product 0:999"))
    assert "`store gate_product`" in refusal(*flags, schedule(tmp_path, "split gate_product 128x256"))
    assert "it is an input" in refusal(*flags, schedule(tmp_path, "split q_weight 128x128"))


def test_the_example_needs_a_whole_card(device):
    flags = ("gemm", "--shape", "512,512,512", "--schedule", EXAMPLE, "--device", device)
    if device == "cpu":
        assert "`place c 0:132`: `c` cannot have cores" in refusal("bench", *flags, "--threads", 2)
    else:
        assert bench(*flags)["tflops"] > 0


def test_a_tuned_schedule_is_kept_for_its_shape_and_used(device, tmp_path):
    env = {"HEADRACE_CACHE": str(tmp_path / "cache")}
    flags = ("--shape", "256,256,512", "--device", device)
    printed = headrace("tune", *flags, env=env).stdout
    [kept] = (tmp_path / "cache" / "tuned").glob("*/gemm-256x256x512-bf16.schedule")
    assert kept.read_text() == printed
    assert printed.startswith("headrace-schedule 2\n")
    assert bench("gemm", *flags, env=env)["tuned"]
    assert not bench("gemm", *flags, "--dtype", "tf32", env=env)["tuned"]

    for text in ("damaged", "headrace-schedule 1\nslots 1", "headrace-schedule 1\nsplit nothing 7x7"):
        kept.write_text(text)
        assert not bench("gemm", *flags, env=env)["tuned"]


def test_the_engine_follows_a_models_tuned_schedule(model, tmp_path):
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 1024}
    (model / "config.json").write_text(json.dumps(config))
    env = {"HEADRACE_CACHE": str(tmp_path / "cache")}
    headrace("tune", model, "--tokens", 128, "--device", "cpu", env=env)
    [kept] = (tmp_path / "cache" / "tuned").glob("*/prefill-128x*.schedule")
    kept.write_text("headrace-schedule 1\nslots 7\n")
    bench(
        "prefill",
        model,
        "--tokens",
        128,
        "--device",
        "cpu",
        "--trace",
        trace := tmp_path / "trace.json",
        env=env,
    )
    assert "slots 7" in trace.read_text()
