"""How a server is set up, by the command or by Ray."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from headrace import InputError, _core
from headrace._options import Loading

LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


@dataclass(kw_only=True)
class Config:
    model: str
    loading: Loading
    name: str | None = None
    api_key: str | None = None  # by default, the environment's
    allowed_origins: Sequence[str] = ()
    max_batch: int = _core.max_batch
    max_queue: int = 256
    lora: dict[str, str] = field(default_factory=dict)  # folders, or names on the hub
    lora_folder: Path | None = None

    def __post_init__(self) -> None:
        if self.api_key is None:
            self.api_key = os.environ.get("HEADRACE_API_KEY")
        if self.api_key is not None and not (self.api_key.isascii() and self.api_key.strip()):
            raise InputError("the API key must be ASCII, and not empty")
