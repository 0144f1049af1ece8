"""One revision of a model on the Hugging Face hub, through the cache that other tools share."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from headrace._core import InputError

_TOKEN_HINT = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens"


class Snapshot:
    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._offline = bool(constants.HF_HUB_OFFLINE)
        try:
            with self._explaining("config.json"):
                self.folder = Path(hf_hub_download(repo, "config.json")).parent
        except InputError as error:
            # A name such as models/llama is likelier a slip of the finger if `models` is here.
            if os.path.isdir(os.path.dirname(repo)) and not isinstance(
                error.__cause__, errors.GatedRepoError
            ):
                raise InputError(f"{repo}: no such folder") from error
            raise
        # The cache names the folder after the commit. Asking for that keeps all files of one revision.
        self._commit = self.folder.name

    def fetch(self, name: str) -> None:
        with self._explaining(name):
            hf_hub_download(self._repo, name, revision=self._commit, local_files_only=self._offline)

    def fetch_if_present(self, name: str) -> bool:
        # The cache also remembers which files a revision lacks.
        if try_to_load_from_cache(self._repo, name, revision=self._commit) is None and not self._offline:
            try:
                self.fetch(name)
            except InputError as error:
                if not isinstance(error.__cause__, errors.EntryNotFoundError):
                    raise
                if isinstance(error.__cause__, errors.LocalEntryNotFoundError):
                    self._offline = True
                    warnings.warn(f"{error}; going on with the files in the cache", stacklevel=2)
        return (self.folder / name).exists()

    @contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client lets those of its HTTP and storage libraries through
            raise InputError(f"{self._repo}: {self._explain(name, error)}") from error

    def _explain(self, name: str, error: Exception) -> str:
        if isinstance(error, errors.GatedRepoError):
            return f"is gated; accept its terms at https://huggingface.co/{self._repo}, and {_TOKEN_HINT}"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"no such folder, and no such model on the hub; if it is private or gated, {_TOKEN_HINT}"
        if isinstance(error, errors.LocalEntryNotFoundError) and self._offline:
            return f"{name} is not in the cache, and the hub is offline (HF_HUB_OFFLINE, or no connection)"
        if isinstance(error, errors.LocalEntryNotFoundError):
            cause = error.__cause__ or error
        elif isinstance(error, errors.EntryNotFoundError):
            return f"has no {name} on the hub"
        else:
            cause = error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            return f"the hub refused {name} (HTTP {status}); if the model is private or gated, {_TOKEN_HINT}"
        reason = f"HTTP {status}" if status else str(cause).strip().partition("\n")[0] or type(cause).__name__
        return f"cannot download {name}: {reason}"
