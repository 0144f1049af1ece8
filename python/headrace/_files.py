"""Reading and writing the user's files, with errors that name them."""

import json
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from headrace._core import InputError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def present(path: Path) -> bool:
    """A dangling link counts, so that reading it fails where a default would otherwise be taken."""
    return os.path.lexists(path)


def decode_text(data: bytes, source: object) -> str:
    """Drops a byte-order mark and turns every kind of line end into LF."""
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: not UTF-8 text (at byte {error.start})") from None


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path}: cannot read: {error.strerror}") from None
    if data.startswith(_LFS_POINTER):
        raise InputError(f"{path}: is a Git LFS pointer, not the file itself; run `git lfs pull`")
    return data


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), path)


def read_json_object(path: Path) -> dict[str, Any]:
    data = read_bytes(path)
    try:
        value = json.loads(data)
    except ValueError as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{path}: JSON is nested too deeply") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object")
    return value


@contextmanager
def output_file(path: Path) -> Iterator[BytesIO]:
    """Yields a buffer that becomes the file, whole, if the block ends without an error.

    The path is tried on entry, so that a bad one is found before the work.
    """
    with _naming(path):
        if path.is_dir():
            raise InputError(f"{path}: cannot write: it is a folder")
        if path.exists() and not os.access(path, os.W_OK):
            raise InputError(f"{path}: cannot write: Permission denied")
        # Renaming would put a plain file in the place of a pipe or of /dev/null.
        in_place = path.exists() and not path.is_file()
        if not in_place:
            tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    content = BytesIO()
    yield content
    with _naming(path):
        if in_place:
            path.write_bytes(content.getbuffer())
        else:
            _replace(Path(os.path.realpath(path)), content)


def _replace(path: Path, content: BytesIO) -> None:
    draft = path.with_name(f".headrace-{os.urandom(8).hex()}")
    try:
        draft.write_bytes(content.getbuffer())
        if path.exists():
            draft.chmod(stat.S_IMODE(path.stat().st_mode))
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"{path}: cannot write: {error.strerror}") from None
