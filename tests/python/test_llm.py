"""headrace.LLM."""

import ctypes
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from checkpoints import (
    BOS,
    END,
    EOS,
    VOCAB,
    edit_json,
    ids_of,
    random_tensors,
    scripted_tensors,
    write_json,
    write_model,
    write_tokenizer,
)
from command import PATIENCE, terminal
from headrace import LLM, DeviceError, Graph, InputError
from headrace._output import Guide


def test_answers_text_through_the_template(parrot, device):
    llm = LLM(parrot, device=device)
    answer = llm.generate("é")
    assert answer.prompt_ids == ids_of("<s>[user]é<|end|>\n>")  # one <s>, the template's
    assert answer.output_ids == [*ids_of("Hi 🦙!"), END]
    assert (answer.text, str(answer), answer.finish_reason) == ("Hi 🦙!", "Hi 🦙!", "stop")
    assert llm.device == device
    assert llm.generate([{"role": "user", "content": "é"}]) == answer
    assert llm.generate(np.array(answer.prompt_ids)) == answer


def test_raw_text_goes_through_the_post_processor(parrot):
    answer = LLM(parrot).generate("H", raw=True)
    assert (answer.prompt_ids, answer.text) == ([BOS, *ids_of("H")], "i 🦙!")


def test_streams_whole_characters(parrot, device):
    llm = LLM(parrot, device=device)
    assert list(llm.stream("")) == ["H", "i", " ", "", "", "", "🦙", "!", ""]
    cut = llm.generate("", max_tokens=5)
    assert (cut.text, cut.finish_reason) == ("Hi \ufffd", "length")
    assert "".join(llm.stream("", max_tokens=5)) == cut.text


@pytest.mark.parametrize("end", [EOS, END, 100], ids=["config", "tokenizer", "generation_config"])
def test_every_end_token_stops_unless_ignored(tmp_path, end):
    folder = write_model(tmp_path, scripted_tensors([10, 11, end, 12, 13]))
    write_json(folder / "generation_config.json", {"eos_token_id": [99, 100]})
    llm = LLM(folder)
    stopped = llm.generate([10], max_tokens=4)
    assert (stopped.output_ids, stopped.finish_reason) == ([11, end], "stop")
    ignored = llm.generate([10], max_tokens=4, ignore_eos=True)
    assert (ignored.output_ids, ignored.finish_reason) == ([11, end, 12, 13], "length")


def test_a_seed_repeats_a_draw(model, device):
    llm = LLM(model, device=device)
    draws = [
        llm.generate([5], max_tokens=20, temperature=1, seed=seed, ignore_eos=True) for seed in (1, 2, 1)
    ]
    assert draws[0] == draws[2] != draws[1]


def test_the_cache_is_kept_between_calls(model, device):
    llm = LLM(model, device=device)
    first = llm.generate(range(5, 45), max_tokens=10, ignore_eos=True)
    longer = [*first.prompt_ids, *first.output_ids, 7]
    second = llm.generate(longer, max_tokens=10, ignore_eos=True)
    assert first.cached_tokens == 0
    assert second.cached_tokens >= len(longer) - 2
    assert second == LLM(model, device=device).generate(longer, max_tokens=10, ignore_eos=True)


def test_closing_or_dropping_a_stream_cancels_it(endless, device):
    llm = LLM(endless, device=device)
    with llm.stream("") as stream:
        assert [next(stream), next(stream)] == ["a", "b"]
    assert list(stream) == []
    assert (stream.result().text, stream.result().finish_reason) == ("ab", "cancelled")
    for _ in llm.stream(""):
        break
    assert llm.generate("", max_tokens=3).text == "aba"


def test_a_stream_outlives_its_model(parrot):
    stream = LLM(parrot).stream("")
    assert "".join(stream) == "Hi 🦙!"


def test_a_process_can_exit_with_a_stream_running(endless, device):
    script = (
        f"import headrace; s = headrace.LLM({str(endless)!r}, device={device!r}).stream(''); print(next(s))"
    )
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, timeout=PATIENCE, check=False
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"a\n", b"")


def test_a_forked_process_is_refused_what_it_inherited_and_may_make_its_own(parrot):
    script = f"""
import os, sys
import numpy as np
from headrace import LLM, Graph, InputError

graph = Graph()
graph.output("y", -graph.input("x", (8,)))
program, llm = graph.compile("cpu"), LLM({str(parrot)!r}, device="cpu")
arrays = dict(x=np.ones(8, "f"), y=np.ones(8, "f"))
calls = [lambda: program.run(arrays), lambda: llm.generate("")]
for call in calls:
    call()
if os.fork() == 0:
    for call in calls * 2:
        try:
            call()
        except InputError as error:
            print("forked" in str(error))
    program = llm = None
    print(LLM({str(parrot)!r}, device="cpu").generate("").text[:2])
    sys.exit()
print(os.wait()[1], llm.generate("").text[:2])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=PATIENCE, check=True)
    assert result.stdout.split() == [*[b"True"] * 4, b"Hi", b"0", b"Hi"]


def test_decoding_goes_on_while_python_holds_the_interpreter_lock(endless, device):
    stream = LLM(endless, device=device).stream("", max_tokens=200)
    ctypes.PyDLL(None).sleep(2)  # PyDLL keeps the lock. A loop that needed it would have one token by now.
    assert len(stream._call._mailbox.take()) > 10


def test_calls_from_several_threads_get_their_own_answers(tmp_path, device):
    llm = LLM(write_model(tmp_path, scripted_tensors(range(10, 50))), device=device)
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda token: llm.generate([token], max_tokens=20).output_ids, range(10, 18))
    assert list(answers) == [list(range(token + 1, token + 21)) for token in range(10, 18)]


def test_a_stream_that_is_left_open_holds_up_no_other_call(endless):
    llm = LLM(endless)
    with llm.stream("") as unread:
        assert llm.generate("", max_tokens=3).text == "aba"
        assert next(unread) == "a"


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        (range(0), {}, "empty"),
        ([5], {"stop": [""]}, "stop"),
        ([5], {"min_tokens": 3, "max_tokens": 2}, "min_tokens"),
        ([5], {"tools": [{}]}, "need messages"),
        ([VOCAB], {}, str(VOCAB)),
        ([-1], {}, "token id"),
        ([1.5], {}, "token id"),
        ([1, "a", "b"], {}, "token id"),
        (b"hi", {}, "not bytes"),
        (None, {}, "not NoneType"),
        ("\ud800", {}, "UTF-8"),
        ([5] * 513, {}, "512"),
        ([{"role": "user", "content": ""}], {"raw": True}, "raw"),
        ([5], {"max_tokens": -1}, "max_tokens"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"top_k": 2**40}, "top_k"),
        ([5], {"top_p": "1"}, "top_p"),
        ([5], {"seed": -1}, "seed"),
    ],
)
def test_a_bad_request_is_refused_and_the_next_one_works(parrot, prompt, settings, message):
    llm = LLM(parrot)
    with pytest.raises(InputError, match=message):
        llm.generate(prompt, **settings)
    assert llm.generate("").text == "Hi 🦙!"


def test_a_mistyped_setting_is_refused(parrot):
    with pytest.raises(TypeError, match="max_new_tokens"):
        LLM(parrot).generate("", max_new_tokens=1)


def test_a_nan_weight_fails_the_request(tmp_path, device):
    tensors = random_tensors()
    tensors["model.norm.weight"][3] = np.nan
    with pytest.raises(DeviceError, match="finite"):
        LLM(write_model(tmp_path, tensors), device=device).generate([5])


def test_the_context_bounds_the_answer(model):
    edit_json(model / "config.json", max_position_embeddings=4096)
    llm = LLM(model, max_context=20)
    answer = llm.generate([5] * 12, ignore_eos=True)
    assert (llm.max_context, len(answer.output_ids), answer.finish_reason) == (20, 8, "length")


def test_a_list_of_prompts_gives_a_list_of_answers(parrot, device):
    llm = LLM(parrot, device=device)
    prompts = ["Hello", [{"role": "user", "content": "Who?"}], ids_of(">H")] * 30
    answers = llm.generate(prompts, logits=True)
    assert [answer.text for answer in answers] == ["Hi 🦙!", "Hi 🦙!", "i 🦙!"] * 30
    assert answers[:3] == [llm.generate(prompt) for prompt in prompts[:3]]
    assert len(answers[0].logits) == len(answers[0].output_ids)
    assert llm.generate([np.array(ids_of(">H"))] * 2) == [answers[2]] * 2
    with pytest.raises(InputError, match="prompt 1: token id 999"):
        llm.generate([[1], [999]])


def test_each_prompt_may_have_settings_and_several_answers(model):
    llm = LLM(model)
    first, second, third = llm.generate(
        [[5], [6], [5]],
        [{}, {"max_tokens": 2}, {"n": 3, "temperature": 2}],
        max_tokens=6,
        seed=1,
        ignore_eos=True,
    )
    assert (len(first.output_ids), len(second.output_ids)) == (6, 2)
    assert len({tuple(answer.output_ids) for answer in third}) == 3
    assert third[2] == llm.generate([5], max_tokens=6, seed=3, temperature=2, ignore_eos=True)
    assert llm.generate([]) == []
    with pytest.raises(InputError, match="one dict of settings for each"):
        llm.generate([[5], [6]], [{}])


def test_logprobs_are_those_of_the_logits(model):
    answer = LLM(model).generate([5], max_tokens=3, logits=True, logprobs=2, repetition_penalty=2)
    for row, token, entry in zip(answer.logits, answer.output_ids, answer.logprobs, strict=True):
        expected = row - np.logaddexp.reduce(row.astype(np.float64))
        assert (entry.token_id, entry.logprob) == (token, pytest.approx(expected[token], abs=1e-5))
        assert [top.token_id for top in entry.top] == list(np.argsort(-row)[:2])


def test_a_list_shows_a_bar_on_a_terminal_alone(parrot):
    script = f"import headrace; headrace.LLM({str(parrot)!r}, device='cpu').generate(['a', 'b', 'c'])"
    command = [sys.executable, "-c", script]
    assert subprocess.run(command, capture_output=True, timeout=PATIENCE, check=True).stderr == b""
    with terminal() as (screen, device):
        subprocess.run(command, stderr=device, timeout=PATIENCE, check=True)
        assert b" 0/3 " in os.read(screen, 1 << 16)


def test_a_model_is_freed_with_its_last_reference(parrot):
    llm = LLM(parrot)
    finished = llm.stream("")
    finished.result()
    model = weakref.ref(llm._model)
    del llm
    assert model() is None


def test_a_control_character_in_a_name_is_escaped(tmp_path):
    with pytest.raises(InputError) as refusal:
        LLM(tmp_path / "a\x1b[2Jb")
    assert "a\\x1b[2Jb" in str(refusal.value)


@pytest.mark.parametrize(("status", "warns"), [(0, True), (803, True), (100, False)])
def test_auto_warns_if_it_passes_over_a_card_that_is_there(parrot, monkeypatch, recwarn, status, warns):
    if LLM(parrot).device != "cpu":
        pytest.skip("auto takes this machine's card")
    recwarn.clear()
    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuInit=lambda _: status))
    graph = Graph()
    graph.output("y", graph.input("x", (4,)) * 2)
    for device in ("cpu", "auto"):
        LLM(parrot, device=device)
        graph.compile(device)
    said = [("there is a GPU: " in str(each.message), each.filename) for each in recwarn]
    assert said == [(True, __file__)] * 2 * warns


def test_think_overrides_the_template_s_own_default_either_way(model):
    write_tokenizer(model, template="{{ enable_thinking | default('?') }}")
    llm = LLM(model)
    for think, prompt in ((None, "?"), (True, "True"), (False, "False")):
        assert llm.generate("Hi", think=think, max_tokens=1).prompt_ids == ids_of(prompt)


def test_a_constrained_stream_that_nobody_reads_holds_up_no_later_call(parrot):
    llm = LLM(parrot)
    with llm.stream("Hi", structured_outputs={"regex": "a{300}"}) as stream, ThreadPoolExecutor(1) as pool:
        first = next(stream)
        whole_cache = pool.submit(llm.generate, [5] * (llm.max_context - 1), ignore_eos=True)
        try:
            assert len(whole_cache.result(PATIENCE).output_ids) == 1
            assert (len(stream.output_ids), first + "".join(stream)) == (1, "a" * 300)
        finally:
            stream.close()  # or else a failure would leave the pool waiting


def test_a_mask_that_fails_ends_its_call_with_the_cause(parrot, monkeypatch):
    def fail(guide, token):
        raise InputError("too many alternatives")

    llm = LLM(parrot)
    stream = llm.stream("Hi", structured_outputs={"regex": "a{9}"})
    monkeypatch.setattr(Guide, "mask_after", fail)
    with pytest.raises(InputError, match="too many alternatives"):
        stream.result()
    assert llm.generate("Hi").text == "Hi 🦙!"


def test_each_takes_only_dicts(parrot):
    with pytest.raises(InputError, match="list of dicts"):
        LLM(parrot).generate(["a", "b"], [None, {"max_tokens": 1}])
