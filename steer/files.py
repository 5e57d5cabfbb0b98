"""Path validation, the cache directory, and atomic writes."""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

lazy import platformdirs

from steer import limits, model_files, scratch
from steer.errors import InputError
from steer.validation import ArgumentError


def _parse_path(value: Any, name: str) -> str | os.PathLike[str]:
    with suppress(TypeError, UnicodeEncodeError):
        if isinstance(os.fspath(value), str) and b"\0" not in os.fsencode(value):
            return value
    raise ArgumentError(name, "a path", value)


type PathLike = Annotated[str | os.PathLike[str], _parse_path]


def expand_home(path: PathLike) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this accepts a file name such as `~v.gguf`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def get_cache_directory() -> Path:
    """Return `STEER_CACHE`, or else the user's cache directory."""
    return expand_home(os.environ.get("STEER_CACHE") or platformdirs.user_cache_dir("steer")).absolute()


def write_cache_record(path: Path, content: bytes) -> None:
    """Store a value that can be computed again. With a read-only cache, nothing is stored."""
    with suppress(OSError, InputError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(path) as partial_path:
            partial_path.write_bytes(content)


def compute_fingerprint(paths: Iterable[Path], salt: str = "") -> str:
    """Return a short hash that changes when any file in `paths` is modified."""
    stats = [(path.resolve(), path.stat()) for path in paths]
    signatures = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats]
    return hashlib.sha256(ascii((salt, signatures)).encode()).hexdigest()[:16]


def check_input_path(path: PathLike, description: str) -> Path:
    """Reject a data or vector file that is missing or too large. `description` names it in the error."""
    path = expand_home(path)
    if not path.exists():
        raise InputError(f"{path}: no such {description}")
    if path.is_dir():
        raise InputError(f"{path}: this is a directory, not a {description}")
    limits.check_count(path.stat().st_size, limits.MAX_FILE_BYTES, f"bytes for a {description} in {path}")
    return path


def _list_input_files(inputs: Iterable[PathLike]) -> Iterator[Path]:
    """Yield the existing files in `inputs`, with and without `~` expansion, and checkpoints' files."""
    for source in inputs:
        for path in {Path(source), expand_home(source)}:
            candidates = model_files.list_checkpoint_files(path) if path.is_dir() else [path]
            yield from (candidate for candidate in candidates if candidate.exists())


def _check_not_model(path: Path, *, allow_gguf: bool = False) -> None:
    if model_files.is_ollama_file(path):
        raise InputError(f"cannot write {path}: it is part of Ollama's store; choose another path")
    if model_files.is_gguf_model(path) and not allow_gguf:
        raise InputError(
            f"cannot write {path}: it is an existing GGUF model; delete it or choose another path"
        )
    if model_files.is_safetensors(path) or model_files.is_checkpoint_file(path):
        raise InputError(f"cannot write {path}: it is part of a model checkpoint; choose another path")


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


def check_output_path(path: PathLike, inputs: Iterable[PathLike] = (), *, allow_gguf: bool = False) -> Path:
    """Reject a path that cannot be written, is one of `inputs`, or belongs to a model.

    `allow_gguf` is for a writer of models, which accepts an existing GGUF if its content is identical.
    """
    path = expand_home(path)
    if path.exists() and not path.is_file():
        reason = "a directory" if path.is_dir() else "not a regular file"
        raise InputError(f"cannot write {path}: it is {reason}")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the directory {path.parent} does not exist")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: no permission to write in {path.parent}")
    with translate_write_errors(path):
        if path.exists() and any(map(path.samefile, _list_input_files(inputs))):
            raise InputError(f"cannot write {path}: it is also an input")
        _check_not_model(path, allow_gguf=allow_gguf)
    return path


@contextmanager
def write_atomically(path: PathLike, *, allow_identical: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only if the block exits without an exception.

    A model is never replaced. With `allow_identical`, writing the same bytes over a GGUF model is a no-op.
    """
    target = check_output_path(path, allow_gguf=allow_identical).resolve()
    with translate_write_errors(path), scratch.create_sibling_file(target) as partial_path:
        yield partial_path
        if target.exists():
            if allow_identical and filecmp.cmp(partial_path, target, shallow=False):
                return
            _check_not_model(Path(path))
        with partial_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, partial_path)
        partial_path.replace(target)
