"""The live comparison with transformers."""

import numpy as np
import pytest

from headrace import LLM

torch = pytest.importorskip("torch", reason="the live comparison needs torch and transformers")
transformers = pytest.importorskip("transformers", reason="the live comparison needs torch and transformers")


def reference_logits(folder, dtype, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].float().numpy()


def test_the_accuracy_gate(smollm, device, capsys):
    """At each position the error is |logits - exact| / |exact|, where exact is transformers in float32.
    Our largest may be at most twice that of transformers in bf16."""
    prompt = "Explain how a water turbine turns a river's flow into electricity."
    answer = LLM(smollm, device=device).generate(
        prompt, max_tokens=128, temperature=0.8, seed=1, ignore_eos=True, logits=True
    )
    fed = answer.prompt_ids + answer.output_ids[:-1]
    exact, bf16 = (reference_logits(smollm, dtype, fed)[-128:] for dtype in (torch.float32, torch.bfloat16))
    ours, theirs = (
        (np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()
        for logits in (answer.logits, bf16)
    )
    with capsys.disabled():
        print(f"\nlargest error on {device}: headrace {ours:.5f}, transformers in bf16 {theirs:.5f}")
    assert ours <= 2 * theirs
