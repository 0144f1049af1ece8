"""The names that a request may give as its model: the base, and the adapters."""

import os
import time
from pathlib import Path

from headrace import InputError, _core
from headrace._server.errors import ApiError, Json

_MOST_ADAPTERS = 1024


class Models:
    """A request keeps the adapter that it began with, whatever becomes of the name."""

    def __init__(self, base: str, base_folder: Path, adapter_folder: Path | None) -> None:
        if adapter_folder is not None and not adapter_folder.is_dir():
            raise InputError(f"{adapter_folder}: no such folder")
        self.base = base
        self.adapters: dict[str, _core.Adapter] = {}
        self.base_folder = base_folder
        self._adapter_folder = adapter_folder and adapter_folder.resolve()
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
        root = self.require_adapter_folder()
        try:
            folder = Path(os.path.realpath(root / path, strict=True))
        except (OSError, ValueError):
            folder = None
        if folder is None or not folder.is_relative_to(root):
            raise ApiError(
                400, "lora_path must be a folder inside the server's folder of adapters", param="lora_path"
            )
        try:
            return self.read(name, folder)
        except InputError as error:
            raise ApiError(400, str(error).replace(f"{root}/", "")) from None

    def require_adapter_folder(self) -> Path:
        if self._adapter_folder is None:
            raise ApiError(403, "adapters can be loaded and unloaded only if the server has --lora-folder")
        return self._adapter_folder
