"""What a client's `lora_path` can reach, and what it can learn."""

import pytest

from adapters import write_adapter
from checkpoints import random_tensors
from headrace import _core
from headrace._server.errors import ApiError
from headrace._server.models import Models

FILES = ["adapter_config.json", "adapter_model.safetensors"]


@pytest.fixture
def root(tmp_path):
    for folder in ("root/in", "outside"):
        write_adapter(tmp_path / folder, random_tensors(), 4)
    return tmp_path / "root"


def refusal(model, root, path):
    with pytest.raises(ApiError) as error:
        Models("m", model, root).read_for_client("a", str(path))
    assert error.value.status == 400
    return str(error.value)


def test_a_path_through_the_outside_gets_one_answer_whatever_is_there(model, root, tmp_path):
    (root / "out").symlink_to(tmp_path)
    paths = [
        f"{way_out}/{there}/../root/in"
        for way_out in ("..", "in/../..", "out", tmp_path)
        for there in ("outside", "nothing")
    ]
    paths += ["out/root/in", "out/nothing/in", "../outside", tmp_path / "outside", "in\0", "x" * 5000]
    [answer] = {refusal(model, root, path) for path in paths}
    assert "must be a folder inside" in answer


@pytest.mark.parametrize("name", FILES)
def test_a_link_to_an_outside_file_gets_one_answer_whatever_is_there(model, root, tmp_path, name):
    (tmp_path / "private.json").write_text('{"peft_type": "a private value"}')
    (tmp_path / "private.txt").write_text("a private line")
    answers = set()
    for target in ("private.json", "private.txt", "nothing", "outside", f"outside/{name}"):
        (root / "in" / name).unlink()
        (root / "in" / name).symlink_to(tmp_path / target)
        answers.add(refusal(model, root, "in"))
    assert answers == {refusal(model, root, "nothing")}


def test_a_hub_cache_inside_the_folder_loads(model, root):
    snapshot = root / "models--owner--name" / "snapshots" / "0123"
    snapshot.mkdir(parents=True)
    (root / "in").rename(snapshot.parent.parent / "blobs")
    for name in FILES:
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    (root / "latest").symlink_to(snapshot)
    for path in (snapshot.relative_to(root), "latest", "./latest/"):
        assert isinstance(Models("m", model, root).read_for_client("a", str(path)), _core.Adapter)


def test_an_absolute_path_may_spell_the_folder_as_the_operator_did(model, root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    models = Models("m", model, tmp_path / "alias")
    for path in (root / "in", tmp_path / "alias" / "in"):
        assert isinstance(models.read_for_client("a", str(path)), _core.Adapter)


def test_a_fault_of_the_adapter_is_named_without_the_servers_paths(model, root):
    (root / "in" / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    assert refusal(model, root, "in").startswith('in/adapter_config.json: peft_type is "IA3"')
    assert str(root) not in refusal(model, root, ".")
