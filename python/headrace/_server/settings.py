"""How a server is set up."""

from dataclasses import dataclass, field
from pathlib import Path

from headrace import _core


@dataclass(kw_only=True)
class Settings:
    model: str
    name: str | None = None
    api_key: str | None = None
    engine: _core.LLMOptions
    max_batch: int = _core.max_batch
    max_queue: int = 256
    lora: dict[str, Path] = field(default_factory=dict)
    lora_folder: Path | None = None
