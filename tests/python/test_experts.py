"""Small mixtures of experts, as transformers itself saves and runs them."""

import numpy as np
import pytest

from checkpoints import VOCAB, numeral_tokenizer
from command import headrace
from headrace import LLM
from server import serving

REASON = "the live comparison needs torch and transformers"
torch = pytest.importorskip("torch", reason=REASON)
transformers = pytest.importorskip("transformers", reason=REASON)

EXPERTS, TOP = 12, 2
PROMPT = [3 + 7 * i % 250 for i in range(150)]


def save(folder, *, fused=False, favourites=(), **config):
    """No rounding can change a token's experts, so the gate judges every position. The routers read only the
    first features, which the embedding sets to evenly spaced levels and no layer writes. Each token has its
    own order of the levels, in which `favourites` come first."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 96, "moe_intermediate_size": 64, "vocab_size": VOCAB}
    counts = {"num_hidden_layers": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"num_experts": EXPERTS, "num_experts_per_tok": TOP, "initializer_range": 0.08}
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**(sizes | counts | config)))
    order = torch.rand(VOCAB, EXPERTS)
    order[:, list(favourites)] += 1
    with torch.no_grad():
        model.model.embed_tokens.weight[:, :EXPERTS] = torch.linspace(-0.5, 0.5, EXPERTS)[
            order.argsort().argsort()
        ]
        for name, parameter in model.named_parameters():
            if name.endswith("mlp.gate.weight"):
                features = torch.arange(EXPERTS) if favourites else torch.randperm(EXPERTS)
                parameter.copy_(2 * torch.eye(*parameter.shape)[features])
            elif name.endswith(("o_proj.weight", "down_proj.weight", "experts.down_proj")):
                parameter[..., :EXPERTS, :] = 0
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not fused)
    numeral_tokenizer().save(str(folder / "tokenizer.json"))
    assert (b"experts.gate_up_proj" in (folder / "model.safetensors").read_bytes()) == fused
    return folder


def judge(folder, answer):
    """A function that gives the largest error of some logits as a share of what the gate allows, and the
    experts that any token chose."""
    fed = torch.tensor([answer.prompt_ids + answer.output_ids[:-1]])
    with torch.no_grad():
        outputs = [
            transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)(
                fed, output_router_logits=True
            )
            for dtype in (torch.float32, torch.bfloat16)
        ]
    chosen, chosen_in_bf16 = (torch.cat(output.router_logits).topk(TOP).indices for output in outputs)
    assert torch.equal(chosen, chosen_in_bf16)
    exact, bf16 = (output.logits[0, -len(answer.logits) :].float().numpy() for output in outputs)

    def error(logits):
        return (np.linalg.norm(logits - exact, axis=1) / np.linalg.norm(exact, axis=1)).max()

    return lambda logits: error(logits) / (2 * error(bf16)), set(chosen.flatten().tolist())


def expect_gate(folder, answer, favourites):
    gate_share, chosen = judge(folder, answer)
    assert gate_share(answer.logits) <= 1
    assert chosen == set(favourites or range(EXPERTS))


@pytest.mark.parametrize(
    "config",
    [
        {"norm_topk_prob": True},
        {"fused": True},
        {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9},
        {"favourites": (2, 11), "norm_topk_prob": True},
    ],
    ids=["apart", "fused", "among dense layers", "always the same"],
)
def test_a_batch_meets_the_gate(tmp_path, device, config):
    llm = LLM(save(tmp_path, **config), device=device, max_context=512)
    prompts = [PROMPT, PROMPT[5:9], PROMPT[20:40]]
    for answer in llm.generate(prompts, max_tokens=24, temperature=1, seed=1, ignore_eos=True, logits=True):
        expect_gate(tmp_path, answer, config.get("favourites"))


def test_garbage_in_any_one_row_fails_the_gate(tmp_path, device):
    llm = LLM(save(tmp_path), device=device, max_context=512)
    answer = llm.generate(PROMPT, max_tokens=20, temperature=1, seed=1, ignore_eos=True, logits=True)
    gate_share, _ = judge(tmp_path, answer)
    for row in range(20):
        damaged = np.array(answer.logits)
        damaged[row] = damaged[row, ::-1]
        assert gate_share(damaged) > 2


@pytest.mark.parametrize("favourites", [(), (2, 11)], ids=["spread", "always the same"])
def test_a_long_prompt_is_dealt_to_the_experts(tmp_path, device, favourites):
    folder = save(tmp_path, moe_intermediate_size=128, favourites=favourites)
    llm = LLM(folder, device=device, max_context=1024)
    prompt = [3 + 7 * i % 251 for i in range(513)]
    answer = llm.generate(prompt, max_tokens=24, temperature=1, seed=1, ignore_eos=True, logits=True)
    expect_gate(folder, answer, favourites)

    trace = tmp_path / "trace.json"
    headrace("bench", "prefill", folder, "--tokens=513", f"--trace={trace}", f"--device={device}")
    assert "dealt_tokens" in trace.read_text()


def test_the_server_gives_the_same_tokens(tmp_path, device):
    llm = LLM(save(tmp_path), device=device, max_context=512)
    expected = llm.generate(PROMPT, max_tokens=8, temperature=0, ignore_eos=True).text
    with serving(tmp_path, f"--device={device}", "--max-context=512", "--max-batch=2") as server:
        answer = server.complete(PROMPT, max_tokens=8, temperature=0, extra_body={"ignore_eos": True})
    assert answer.choices[0].text == expected != ""
