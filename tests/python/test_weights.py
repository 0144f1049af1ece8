"""The option `weights`, in Python and on the command line."""

import json

import numpy as np
import pytest

from adapters import write_adapter
from checkpoints import edit_json, random_tensors
from command import headrace, refusal
from headrace import LLM, InputError

PROMPT = [3 + 7 * i % 250 for i in range(150)]


def logits_of(folder, device, prompt=PROMPT, **options):
    llm = LLM(folder, device=device, max_context=256, **options)
    return llm.generate(prompt, max_tokens=8, temperature=0, ignore_eos=True, logits=True).logits


def test_packing_changes_no_bit_of_a_real_models_logits(smollm, device, monkeypatch):
    monkeypatch.setenv("HEADRACE_PACK", "1")
    packed, plain = (logits_of(smollm, device, weights=weights) for weights in ("auto", "bf16"))
    assert packed.tobytes() == plain.tobytes()
    bench = json.loads(headrace("bench", "decode", smollm, f"--device={device}", "--json").stdout)
    assert bench["encodings"][0] == "bf12"


@pytest.mark.parametrize("prompt", [PROMPT[:5], PROMPT], ids=["short", "long"])
def test_an_adapter_applies_over_packed_weights(model, tmp_path, device, monkeypatch, prompt):
    monkeypatch.setenv("HEADRACE_PACK", "1")
    write_adapter(adapter := tmp_path / "adapter", random_tensors(), rank=8)
    packed, plain, fp8 = (
        logits_of(model, device, prompt, lora=adapter, weights=each) for each in ("auto", "bf16", "fp8")
    )
    assert packed.tobytes() == plain.tobytes()
    without = logits_of(model, device, prompt, weights="fp8")
    assert np.linalg.norm(fp8[0] - plain[0]) < np.linalg.norm(without[0] - plain[0]) / 3


def test_bench_counts_the_bytes_as_stored(model, device):
    def bench(weights):
        flags = f"--device={device}", f"--weights={weights}", "--random-weights", "--json"
        return json.loads(headrace("bench", "decode", model, *flags).stdout)

    plain, int4 = bench("bf16"), bench("int4")
    assert (plain["encodings"], set(int4["encodings"])) == (["rows"], {"rows", "int4"})
    quantised = sum(tensor.size for name, tensor in random_tensors().items() if "_proj" in name)
    for figure in ("weight_bytes", "bytes_per_step"):
        assert plain[figure] - int4[figure] == quantised * (16 - 4.5) / 8


def test_compile_follows_the_target_the_option_and_the_config(model, tmp_path):
    def encodings(*flags, **options):
        headrace("compile", model, "--sms=2", "-o", tmp_path / "step", *flags, **options)
        [line] = [
            line
            for line in (tmp_path / "step").read_text().splitlines()
            if line.startswith("input up_weight ")
        ]
        return [name for name in ("bf12", "fp8", "int4") if name in line]

    assert encodings("--target=h200") == []
    assert encodings("--target=h200", env={"HEADRACE_PACK": "1"}) == ["bf12"]
    edit_json(model / "config.json", hidden_size=2048, intermediate_size=8192, head_dim=64)
    assert encodings("--target=h200") == ["bf12"]
    assert encodings("--target=h200", "--weights=bf16") == []
    assert encodings("--target=h200", env={"HEADRACE_PACK": "0"}) == []
    assert encodings("--target=cpu") == []
    assert encodings("--target=cpu", "--weights=int4") == ["int4"]
    edit_json(model / "config.json", quantization_config={"quant_method": "fp8"})
    assert encodings("--target=cpu", "--weights=int4") == ["fp8"]


def test_an_unknown_value_is_refused(model):
    with pytest.raises(InputError, match="weights must be one of auto, bf16, fp8, int4, not 'int8'"):
        LLM(model, weights="int8")
    assert "HEADRACE_PACK" in refusal("run", model, "-p", "Hi", "--device=cpu", env={"HEADRACE_PACK": "yes"})
