"""One revision of a repository on the Hugging Face hub, through the cache that other tools share."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

from headrace._core import InputError

_TOKEN_HINT = "set HF_TOKEN to a token from https://huggingface.co/settings/tokens"


class AbsentError(InputError):
    """The hub has answered that there is no such file."""


class UnreachableError(InputError):
    """The hub has not answered, and the cache does not know."""


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self._name = name
        self._revision = revision
        self._label = f"{name}@{revision}" if revision else name

    def open(self, first_file: str) -> "Snapshot":
        """Fetches one file, and so learns the revision's commit."""
        try:
            folder = self.fetch(first_file).parent
        except InputError as error:
            # A name such as models/llama is likelier a slip of the finger if `models` is here.
            is_gated = isinstance(error.__cause__, errors.GatedRepoError)
            if os.path.isdir(os.path.dirname(self._name)) and not is_gated:
                raise InputError(f"{self._name}: no such folder") from error
            raise
        return Snapshot(self._name, folder, self._label)

    def fetch(self, file: str) -> Path:
        with self._explaining(file):
            return Path(hf_hub_download(self._name, file, revision=self._revision))

    def has(self, file: str) -> bool:
        try:
            with self._explaining(file):
                hf_hub_download(self._name, file, revision=self._revision, dry_run=True)
        except AbsentError:
            return False
        return True

    def some_files(self, *likely: str) -> list[str]:
        """For a message. A mirror may not list files, and then only the `likely` ones are looked for."""
        with suppress(InputError), self._explaining("the list of files"):
            return huggingface_hub.list_repo_files(self._name, revision=self._revision)
        return [file for file in likely if self.has(file)]

    @contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub's client lets those of its HTTP and storage libraries through
            kind, reason = self._explain(file, error)
            raise kind(f"{self._label}: {reason}") from error

    def _explain(self, file: str, error: BaseException) -> tuple[type[InputError], str]:
        causes = list(_causes(error))
        # Mirrors send no more than a status, and the client then wraps it.
        responses = (getattr(cause, "response", None) for cause in causes)
        status = next((response.status_code for response in responses if response is not None), None)

        def caused_by(*kinds: type[Exception]) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        if caused_by(errors.GatedRepoError):
            terms = f"https://huggingface.co/{self._name}"
            return InputError, f"is gated; accept its terms at {terms}, and {_TOKEN_HINT}"
        if caused_by(errors.RepositoryNotFoundError, errors.HFValidationError):
            reason = "no such folder, and no such model on the hub"
            return InputError, f"{reason}; if it is private or gated, {_TOKEN_HINT}"
        if caused_by(errors.RevisionNotFoundError):
            return InputError, "no such revision on the hub; give a branch, a tag or a commit"
        if status == HTTPStatus.NOT_FOUND:
            return AbsentError, f"has no {file} on the hub"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            reason = f"the hub refused {file} (HTTP {status})"
            return InputError, f"{reason}; if the model is private or gated, {_TOKEN_HINT}"
        way_on = "or name a folder that holds the files"
        if constants.HF_HUB_OFFLINE:
            reason = f"{file} is not in the cache, nor known to be absent, and HF_HUB_OFFLINE is set"
            return UnreachableError, f"{reason}; run once without it, {way_on}"
        cause = error.__cause__ or error
        reason = f"HTTP {status}" if status else str(cause).strip().partition("\n")[0] or type(cause).__name__
        return UnreachableError, f"cannot download {file}: {reason}; try again, {way_on}"


class Snapshot(Repository):
    """A repository at one commit. Its files never change, so the hub is asked about each only once."""

    def __init__(self, name: str, folder: Path, label: str) -> None:
        super().__init__(name, folder.name)  # the cache names the folder after the commit
        self.folder = folder
        self._label = label

    def has(self, file: str) -> bool:
        known = self._recall(file)
        if known is None:
            known = super().has(file)
            if not known:
                self._remember_absent(file)
        return known

    def fetch_if_present(self, file: str) -> bool:
        if self._recall(file) is False:
            return False
        try:
            self.fetch(file)
        except AbsentError:
            self._remember_absent(file)
            return False
        return True

    def _recall(self, file: str) -> bool | None:
        cached = try_to_load_from_cache(self._name, file, revision=self._revision)
        if cached is not None:
            return isinstance(cached, str)
        return None if self._listing is None else file in self._listing

    def _remember_absent(self, file: str) -> None:
        """The client does this only if the answer names the commit, which a mirror's does not."""
        mark = self.folder.parent.parent / ".no_exist" / self.folder.name / file
        with suppress(OSError):  # the cache may be read-only
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    @cached_property
    def _listing(self) -> set[str] | None:
        """The list of files that snapshot_download leaves in the cache, in the clients that have one."""
        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            with suppress(errors.CachedRepoTreeNotFoundError):
                tree = huggingface_hub.get_cached_repo_tree(self._name, revision=self._revision)
                return {file.path for file in tree}
        return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
