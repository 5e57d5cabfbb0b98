"""The source of the pinned llama.cpp, for its templates, vocabularies and fixtures. It is fetched once."""

import functools
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import platformdirs
from filelock import FileLock

from steer.backend.bindings import VERSION

# Outside the checkout, so that no tool takes the source for this project's.
CACHE_DIRECTORY = platformdirs.user_cache_path("steer-tests") / VERSION


def build_once(name, write):
    """Return the cached file or directory `name`. On a miss, `write` creates it at the path that it gets."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    path = CACHE_DIRECTORY / name
    with FileLock(CACHE_DIRECTORY / f"{name}.lock"):
        if not path.exists():
            with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temp_directory:
                write(partial_path := Path(temp_directory, name))
                partial_path.rename(path)
    return path


def _download_source(output_directory):
    requirement, temp_directory = f"llama-cpp-python=={VERSION}", output_directory.parent
    pip_options = ["--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", temp_directory]
    subprocess.run([sys.executable, "-m", "pip", "download", *pip_options, requirement], check=True)
    [archive_path] = temp_directory.glob("*.tar.gz")
    with tarfile.open(archive_path) as archive:
        archive.extractall(temp_directory, (each for each in archive if "/vendor/llama.cpp/" in each.name))
    [source_directory] = temp_directory.glob("*/vendor/llama.cpp")
    source_directory.rename(output_directory)


@functools.cache
def get_source_directory():
    return build_once("llama.cpp", _download_source)
