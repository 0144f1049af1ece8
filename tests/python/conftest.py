import os
import signal

import pytest

from checkpoints import END, ids_of, scripted_tensors, write_model
from headrace import InputError, _core
from headrace._source import Source

pytest.register_assert_rewrite("command")


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """Keeps the tests, and the commands they start, from the user's program cache and machine description."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_CACHE", str(tmp_path_factory.mktemp("programs")))
        patch.delenv("HEADRACE_MACHINE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def audible_ctrl_c():
    """A shell's background jobs ignore SIGINT, and so would the commands that they start."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", params=["cpu", "cuda"])
def device(request):
    if request.param == "cpu":
        return "cpu"
    try:
        return _core.open_device("cuda", 0).id
    except InputError as error:
        if os.environ.get("HEADRACE_REQUIRE_GPU") == "1":
            pytest.fail(f"HEADRACE_REQUIRE_GPU=1, but {error}")
        pytest.skip(f"needs a Hopper card: {error}")


@pytest.fixture
def model(tmp_path):
    """A tiny Llama with random weights, which a test may damage."""
    return write_model(tmp_path / "model")


@pytest.fixture
def parrot(tmp_path):
    """Answers any chat with "Hi 🦙!", in eight tokens and the tokenizer's end token."""
    return write_model(tmp_path / "parrot", scripted_tensors([*ids_of(">Hi 🦙!"), END]))


@pytest.fixture
def endless(tmp_path):
    """Answers with "abab...", for far longer than any test waits."""
    return write_model(tmp_path / "endless", scripted_tensors(ids_of(">aba")), max_position_embeddings=2**20)


@pytest.fixture(scope="session")
def smollm():
    """The folder of SmolLM2-135M-Instruct."""
    source = Source(os.environ.get("HEADRACE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))
    source.fetch_tokenizer()
    source.fetch_weights()
    return source.folder
