"""An output directory that appears only once all its files are complete."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from steer import files, scratch
from steer.errors import InputError
from steer.files import PathLike


def check_output_directory(path: PathLike) -> Path:
    """Reject a path that cannot be written, or is neither new nor an empty directory."""
    directory = files.expand_home(path)
    if not os.path.lexists(directory):
        return files.check_output_path(directory)
    if not directory.is_dir():
        raise InputError(f"cannot write the directory {path}: it is an existing file")
    scratch.remove_orphaned_files(directory)
    if any(directory.iterdir()):
        raise InputError(f"cannot write the directory {path}: it is not empty")
    return directory


@contextmanager
def write_directory(directory: Path, filenames: Sequence[str]) -> Iterator[list[Path]]:
    """Yield a scratch path for each of `filenames`. They move in only if the block raises no exception."""
    with files.translate_write_errors(directory), ExitStack() as stack:
        # An existing directory may be a mount point, to which nothing can be renamed from its parent.
        sibling = directory / "export" if directory.is_dir() else directory
        paths = [stack.enter_context(scratch.create_sibling_file(sibling)) for _ in filenames]
        yield paths
        for path in paths:
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        directory.mkdir(exist_ok=True)
        if {*directory.iterdir()} - {*paths}:
            raise InputError(f"cannot write the directory {directory}: it is no longer empty")
        for path, filename in zip(paths, filenames, strict=True):
            path.replace(directory / filename)
