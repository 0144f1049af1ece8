"""The option `kv_cache`, against transformers with its keys and values rounded to FP8."""

import json

import numpy as np
import pytest

from command import headrace, refusal
from headrace import LLM, InputError

PROMPT = [3 + 7 * i % 250 for i in range(200)]


def answer_of(llm, prompt):
    return llm.generate(prompt, max_tokens=8, temperature=1, seed=1, ignore_eos=True, logits=True)


def reference_logits(folder, answer, dtype, *, rounds=True):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

    class RoundingCache(transformers.DynamicCache):
        def update(self, keys, values, *arguments, **options):
            keys, values = (x.clamp(-448, 448).to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values))
            return super().update(keys, values, *arguments, **options)

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    fed = torch.tensor([answer.prompt_ids + answer.output_ids[:-1]])
    with torch.no_grad():
        logits = model(fed, past_key_values=RoundingCache() if rounds else None).logits
    return logits[0, -len(answer.logits) :].float().numpy()


def errors(logits, exact):
    return np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(
    "config",
    [{}, {"family": "Qwen3", "head_dim": 128}, {"family": "Mistral", "sliding_window": 40}],
    ids=["llama", "qwen3", "window"],
)
def test_the_fp8_cache_meets_the_gate(tmp_path, device, config):
    folder = pytest.importorskip("test_quantised").save_dense(tmp_path, **config)
    llm = LLM(folder, device=device, max_context=256, kv_cache="fp8")
    # Each prompt finds the one before it in the prefix cache.
    for length in (5, 70, 200):
        answer = answer_of(llm, PROMPT[:length])
        exact = reference_logits(folder, answer, "float32")
        ours = errors(answer.logits, exact)
        assert ours.max() <= 2 * errors(reference_logits(folder, answer, "bfloat16"), exact).max()
        unrounded = reference_logits(folder, answer, "float32", rounds=False)
        assert ours.mean() < errors(answer.logits, unrounded).mean()


def test_bench_counts_half_the_bytes(model, device):
    def bench(kv_cache, context):
        flags = f"--device={device}", f"--kv-cache={kv_cache}", f"--context={context}", "--random-weights"
        return json.loads(headrace("bench", "decode", model, *flags, "--json").stdout)

    def bytes_of_more_context(kv_cache):
        short, long = bench(kv_cache, 32), bench(kv_cache, 96)
        return np.array([long[figure] - short[figure] for figure in ("kv_bytes", "bytes_per_step")])

    halved = bytes_of_more_context("fp8")
    assert halved.all()
    assert (2 * halved == bytes_of_more_context("bf16")).all()


@pytest.mark.parametrize("step", ["--batch=2", "--tokens=128"])
@pytest.mark.parametrize("sms", ["--sms=4", "--sms=132"])
def test_a_compiled_step_reads_back_and_passes(model, tmp_path, step, sms):
    headrace("compile", model, sms, "--target=h200", "--kv-cache=fp8", step, "-o", tmp_path / "step")
    assert "input kv_cache fp8[" in (tmp_path / "step").read_text()
    headrace("check", tmp_path / "step")


def test_exec_rounds_an_fp8_tensor_and_widens_it(tmp_path, device):
    (tmp_path / "p").write_text(
        """headrace-program 6
        arena_bytes 32
        input x fp8[1, 4]
        output y fp8[1, 4]
        core 0
        memory
          load x[0, :] to=fp8@0 after=1 send
          store y[0, :] from=fp8@16 recv
        compute 0
          copy out=fp8@16 a=fp8@0 rows=1 cols=4 recv send
        """
    )
    np.save(x := tmp_path / "x.npy", [17, -1000, 2**-9, np.nan])
    y = tmp_path / "y.npy"
    headrace("exec", tmp_path / "p", f"--input=x={x}", "-o", f"y={y}", f"--device={device}")
    np.testing.assert_array_equal(np.load(y), [[16, -448, 2**-9, np.nan]])


def test_an_unknown_value_is_refused(model):
    with pytest.raises(InputError, match="kv_cache must be one of bf16, fp8, not 'int8'"):
        LLM(model, kv_cache="int8")
    assert "--kv-cache" in refusal("run", model, "-p", "Hi", "--kv-cache=int8")
