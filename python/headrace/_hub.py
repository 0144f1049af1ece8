"""One revision of a model on the Hugging Face hub, through the cache that other tools share."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from headrace._core import InputError

_TOKEN_HINT = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens"


class Snapshot:
    def __init__(self, repo: str, revision: str | None = None, first: str = "config.json") -> None:
        self._repo = repo
        self._reachable = not constants.HF_HUB_OFFLINE
        try:
            with self._explaining(first):
                self.folder = Path(hf_hub_download(repo, first, revision=revision)).parent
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
            hf_hub_download(self._repo, name, revision=self._commit)

    def fetch_if_present(self, name: str) -> bool:
        # The cache also remembers which files a revision lacks.
        if self._reachable and try_to_load_from_cache(self._repo, name, revision=self._commit) is None:
            try:
                self.fetch(name)
            except InputError as error:
                if _status(error) != HTTPStatus.NOT_FOUND:
                    if not isinstance(error.__cause__, errors.LocalEntryNotFoundError):
                        raise
                    self._reachable = False
                    warnings.warn(f"{error}; going on with the files in the cache", stacklevel=2)
        return (self.folder / name).exists()

    @contextmanager
    def _explaining(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client lets those of its HTTP and storage libraries through
            raise InputError(f"{self._repo}: {self._explain(name, error)}") from error

    def _explain(self, name: str, error: BaseException) -> str:
        status = _status(error)
        if isinstance(error, errors.GatedRepoError):
            return f"is gated; accept its terms at https://huggingface.co/{self._repo}, and {_TOKEN_HINT}"
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return f"no such folder, and no such model on the hub; if it is private or gated, {_TOKEN_HINT}"
        if status == HTTPStatus.NOT_FOUND:
            return f"has no {name} on the hub"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            return f"the hub refused {name} (HTTP {status}); if the model is private or gated, {_TOKEN_HINT}"
        if constants.HF_HUB_OFFLINE:
            return f"{name} is not in the cache, and HF_HUB_OFFLINE is set"
        cause = error.__cause__ or error
        reason = f"HTTP {status}" if status else str(cause).strip().partition("\n")[0] or type(cause).__name__
        return f"cannot download {name}: {reason}"


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. Mirrors send no more than that, and the client then wraps it."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)
