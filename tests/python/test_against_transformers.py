"""The live comparison with transformers."""

import json

import numpy as np
import pytest

from checkpoints import write_json
from command import run_json
from headrace import LLM
from server import serving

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


def test_a_penalty_in_the_checkpoint_is_the_default_everywhere(smollm, device, tmp_path):
    for path in smollm.iterdir():
        (tmp_path / path.name).symlink_to(path)
    stated = json.loads((smollm / "generation_config.json").read_text())
    (tmp_path / "generation_config.json").unlink()
    write_json(
        tmp_path / "generation_config.json", stated | {"repetition_penalty": 1.3, "max_new_tokens": 19}
    )
    prompt = "What is a water turbine?"  # its answer's first near tie is at the 20th token

    llm = LLM(tmp_path, device=device, max_context=256)
    ours, plain = llm.generate(prompt), llm.generate(prompt, repetition_penalty=1)
    assert run_json(tmp_path, "-p", prompt, "--device", device, "--max-context=256")["text"] == ours.text
    with serving(tmp_path, f"--device={device}", "--max-context=256", "--max-batch=1") as server:
        assert server.chat(prompt).choices[0].message.content == ours.text

    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    theirs = reference.generate(torch.tensor([ours.prompt_ids]))
    expected = theirs[0, len(ours.prompt_ids) :].tolist()
    assert ours.output_ids == expected != plain.output_ids

    # Past near ties, each token is still what transformers' penalty makes of our own logits.
    longer = llm.generate("Write a short poem about a river.", max_tokens=60, logits=True)
    penalise = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    for count, (token, logits) in enumerate(zip(longer.output_ids, longer.logits, strict=True)):
        seen = torch.tensor([longer.prompt_ids + longer.output_ids[:count]])
        assert token == penalise(seen, torch.tensor(logits[None])).argmax()
