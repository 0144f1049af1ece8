"""The device's logits processing and log-probabilities, against transformers."""

import numpy as np
import pytest

from checkpoints import EOS, VOCAB, write_model
from headrace import LLM
from server import serving

torch = pytest.importorskip("torch", reason="the live comparison needs torch and transformers")
transformers = pytest.importorskip("transformers", reason="the live comparison needs torch and transformers")

PROMPT = [7, 8, 9, 8, 200]
FAVOURED = {7: 2.0, 8: 2.5, 30: 3.0, 31: 3.0, EOS: 3.0, 9: -4.0}


def openai_penalties(presence, frequency):
    """transformers has none, so this is the formula in OpenAI's documentation."""

    def penalise(ids, scores):
        counts = torch.bincount(ids[0, len(PROMPT) :], minlength=VOCAB)
        return scores - frequency * counts - presence * (counts > 0)

    return penalise


def processors_for(settings):
    """In the order of transformers' generate()."""
    t = transformers
    makers = {
        "logit_bias": lambda biases: t.SequenceBiasLogitsProcessor({(k,): v for k, v in biases.items()}),
        "repetition_penalty": t.RepetitionPenaltyLogitsProcessor,
        "presence_penalty": lambda presence: openai_penalties(presence, settings["frequency_penalty"]),
        "min_tokens": lambda least: t.MinNewTokensLengthLogitsProcessor(len(PROMPT), least, [EOS]),
        "suppress_tokens": t.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda ids: t.SuppressTokensAtBeginLogitsProcessor(ids, len(PROMPT)),
        "temperature": t.TemperatureLogitsWarper,
        "top_k": t.TopKLogitsWarper,
        "top_p": t.TopPLogitsWarper,
        "min_p": t.MinPLogitsWarper,
    }
    return [make(settings[name]) for name, make in makers.items() if name in settings]


def distributions(answer, processors):
    """For each token of an answer, what transformers makes of the logits that it was drawn from."""
    for count, logits in enumerate(answer.logits):
        ids, scores = torch.tensor([PROMPT + answer.output_ids[:count]]), torch.tensor(logits[None])
        for process in processors:
            scores = process(ids, scores)
        yield scores[0].double().softmax(-1).numpy()


@pytest.fixture(scope="module")
def tiny(tmp_path_factory, device):
    folder = write_model(tmp_path_factory.mktemp("model"))
    (folder / "tokenizer.json").unlink()  # so that EOS is the only end token
    return LLM(folder, device=device)


EVERY_EDIT = {
    "logit_bias": FAVOURED,
    "repetition_penalty": 1.4,
    "presence_penalty": 0.4,
    "frequency_penalty": 0.3,
    "min_tokens": 6,
    "suppress_tokens": [31],
    "begin_suppress_tokens": [30],
}


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.8, "top_p": 0.7},
        {"temperature": 1.3, "min_p": 0.2},
        {"temperature": 1.0, "top_k": 40, "top_p": 0.8, "min_p": 0.15},
        {"temperature": 1.0, "top_k": 200, "top_p": 0.8, "min_p": 0.15},
        EVERY_EDIT | {"temperature": 0.9},
        EVERY_EDIT | {"temperature": 0.9, "top_k": 20, "top_p": 0.9, "min_p": 0.05},
    ],
    ids="-".join,
)
def test_tokens_follow_the_distribution_of_transformers_processors(tiny, settings):
    """A token's place in the distribution that it was drawn from, spread over its own mass, is uniform."""
    answers = tiny.generate(PROMPT, n=64, max_tokens=24, seed=1, logits=True, **settings)
    processors, spread, places = processors_for(settings), np.random.default_rng(0), []
    for answer in answers:
        for token, wanted in zip(answer.output_ids, distributions(answer, processors), strict=True):
            assert wanted[token] > 0
            own = wanted[token]
            places.append(wanted[wanted > own].sum() + spread.random() * wanted[wanted == own].sum())
    count = len(places)
    distance = np.abs(np.sort(places) - (np.arange(count) + 0.5) / count).max()
    assert count > 500
    assert distance < 1.95 / np.sqrt(count)  # Kolmogorov's test, at one in a thousand


def test_a_greedy_token_is_the_likeliest_after_transformers_processors(tiny):
    answer = tiny.generate(PROMPT, max_tokens=60, logits=True, **EVERY_EDIT | {"min_tokens": 50})
    wanted = distributions(answer, processors_for(EVERY_EDIT | {"min_tokens": 50}))
    assert answer.output_ids == [each.argmax() for each in wanted]
    # Without `logits`, steps are queued ahead.
    assert tiny.generate(PROMPT, max_tokens=60, **EVERY_EDIT | {"min_tokens": 50}) == answer


def reference_logprobs(folder, dtype, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0, :-1].float().log_softmax(-1).numpy()


def test_a_prompt_scores_as_in_transformers_in_every_interface(smollm, device):
    """As in the accuracy gate, the largest error may be twice that of transformers in bf16."""
    text = " ".join(f"Turbine {i} takes {7 * i % 31} cubic metres a second." for i in range(22))
    llm = LLM(smollm, device=device, max_context=512)
    ids = llm.generate(text, raw=True, max_tokens=1).prompt_ids  # which leaves it in the prefix cache
    assert len(ids) > 256  # the most rows that a step scores
    exact, bf16 = (reference_logprobs(smollm, dtype, ids) for dtype in (torch.float32, torch.bfloat16))
    rows = np.arange(len(ids) - 1)
    allowed = 2 * float(np.abs(bf16 - exact)[rows, ids[1:]].max())

    def assert_close(values):
        assert np.abs(np.array(values) - exact[rows, ids[1:]]).max() <= allowed

    first, *scored = llm.generate(ids, max_tokens=0, prompt_logprobs=2).prompt_logprobs
    assert (first, [own.token_id for own in scored]) == (None, ids[1:])
    assert_close([own.logprob for own in scored])
    for own, wanted in zip(scored, exact, strict=True):
        assert [top.logprob for top in own.top] == pytest.approx(np.sort(wanted)[:-3:-1], abs=allowed)
        surely, possibly = ((wanted > wanted[own.token_id] + side * 2 * allowed).sum() for side in (1, -1))
        assert surely < own.rank <= possibly

    with serving(smollm, f"--device={device}", "--max-context=512", "--max-batch=1") as server:
        # As lm-evaluation-harness asks.
        body = {"prompt": [ids], "max_tokens": 1, "logprobs": 1, "echo": True, "temperature": 0, "seed": 1234}
        [choice] = server.ask("/v1/completions", body)[1]["choices"]
    assert_close(choice["logprobs"]["token_logprobs"][1:-1])
    assert choice["text"].startswith(text)
