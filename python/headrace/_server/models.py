"""The names that a request may give as its model: the base, and the adapters."""

import os
import time
from pathlib import Path

from headrace import InputError, _core
from headrace._server.errors import ApiError, Json

_MOST_ADAPTERS = 1024
_MOST_PARTS = 64  # of a client's path
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")


class Models:
    """A request keeps the adapter that it began with, whatever becomes of the name."""

    def __init__(self, base: str, base_folder: Path, adapter_folder: Path | None) -> None:
        if adapter_folder is not None and not adapter_folder.is_dir():
            raise InputError(f"{adapter_folder}: no such folder")
        self.base = base
        self.adapters: dict[str, _core.Adapter] = {}
        self.base_folder = base_folder
        self._adapter_folder = adapter_folder and adapter_folder.resolve()
        self._root_as_given = Path(adapter_folder or "").absolute()
        self._created = int(time.time())

    def require(self, name: str) -> None:
        if name != self.base and name not in self.adapters:
            message = f"there is no model {name[:200]!r}; /v1/models lists them"
            raise ApiError(404, message, param="model", code="model_not_found")

    def describe(self, name: str) -> Json:
        self.require(name)
        parent = None if name == self.base else self.base
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "headrace",
            "parent": parent,
        }

    def read(self, name: str, folder: Path) -> _core.Adapter:
        """An adapter that could go into `adapters` under that name. It may be slow."""
        if name == self.base or not 0 < len(name) <= 256 or not name.isprintable():
            raise InputError(
                "an adapter's name must have 1 to 256 printable characters, and not be the model's"
            )
        if name not in self.adapters and len(self.adapters) >= _MOST_ADAPTERS:
            raise InputError(f"{_MOST_ADAPTERS} adapters are loaded, which is the limit")
        return _core.load_adapter(folder, self.base_folder)

    def read_for_client(self, name: str, path: str) -> _core.Adapter:
        """Neither the outcome nor a message depends on anything outside the folder of adapters."""
        root = self.require_adapter_folder()
        folder = _adapter_inside(root, Path(path), self._root_as_given)
        if folder is None:
            raise ApiError(
                400,
                "lora_path must be a folder inside the server's folder of adapters, "
                "without `..` or links that lead out of it",
                param="lora_path",
            )
        try:
            return self.read(name, folder)
        except InputError as error:
            raise ApiError(400, str(error).replace(f"{root}/", "").replace(f"{root}:", ".:")) from None

    def require_adapter_folder(self) -> Path:
        if self._adapter_folder is None:
            raise ApiError(403, "adapters can be loaded and unloaded only if the server has --lora-folder")
        return self._adapter_folder


def _adapter_inside(root: Path, path: Path, root_as_given: Path) -> Path | None:
    """The real folder that `path` names, if every step to it and to its files ends inside `root`."""
    for spelling in (root, root_as_given):
        if path.is_relative_to(spelling):
            path = path.relative_to(spelling)
    if path.is_absolute() or ".." in path.parts or len(path.parts) > _MOST_PARTS:
        return None
    folder = root
    for part in path.parts:
        try:
            folder = Path(os.path.realpath(folder / part, strict=True))
        except (OSError, ValueError):
            return None
        if not folder.is_relative_to(root):
            return None
    # Not strict, so that a link to the outside gets one answer whether or not its target exists.
    files = (Path(os.path.realpath(folder / name)) for name in _ADAPTER_FILES)
    return folder if all(file.is_relative_to(root) for file in files) else None
