"""Where a model's files are: a folder, or the hub, from which each is fetched only once it is needed."""

import os
import re
from pathlib import Path

from headrace import _core
from headrace._core import InputError
from headrace._files import read_json_object

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_INDEX = "model.safetensors.index.json"
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


class Source:
    """Makes sure that `folder` has a config.json which we can run, so that no weights are fetched in vain."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None = None) -> None:
        name = os.fspath(model)
        if not name:
            raise InputError("the model's name is empty")
        self._hub = None
        self.folder = Path(os.path.expanduser(name))
        if not os.path.isdir(self.folder):
            if os.path.exists(self.folder):
                raise InputError(f"{name}: is a file; give the folder that holds config.json")
            if not isinstance(model, str) or not _HUB_NAME.fullmatch(name):
                hint = "" if "/" in name else " (a model on the hub is named OWNER/NAME)"
                raise InputError(f"{name}: no such folder{hint}")
            from headrace._hub import Snapshot  # slow to import

            self._hub = Snapshot(name, revision)
            self.folder = self._hub.folder
            for file in (
                "generation_config.json",
                "hf_quant_config.json",
                "quantize_config.json",
                "quant_config.json",
            ):
                self._hub.fetch_if_present(file)
        elif revision is not None:
            raise InputError(f"{name}: is a folder, and only a model on the hub has revisions")
        _core.check_config(self.folder)

    def fetch_tokenizer(self) -> None:
        if self._hub:
            for name in _TOKENIZER_FILES:
                self._hub.fetch_if_present(name)

    def fetch_weights(self) -> None:
        if not self._hub:
            return
        for name in (
            _shard_names(self.folder / _INDEX)
            if self._hub.fetch_if_present(_INDEX)
            else ["model.safetensors"]
        ):
            self._hub.fetch(name)


def adapter_folder(name: str | os.PathLike[str]) -> Path:
    """A folder, or OWNER/NAME[@REVISION] on the hub, whose two files are then fetched."""
    folder = Path(os.path.expanduser(name))
    repo, _, revision = os.fspath(name).partition("@")
    if os.path.exists(folder) or not isinstance(name, str) or not _HUB_NAME.fullmatch(repo):
        return folder
    from headrace._hub import Snapshot

    hub = Snapshot(repo, revision or None, "adapter_config.json")
    hub.fetch("adapter_model.safetensors")
    return hub.folder


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{index}: weight_map must be an object")
    for name in weight_map.values():
        if not isinstance(name, str) or "/" in name or not name.endswith(".safetensors"):
            raise InputError(f"{index}: weight_map names {name!r}, which is not a safetensors file beside it")
    return sorted(set(weight_map.values()))
