"""The cache of converted and quantised models. A newer version of an entry's origin evicts it."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

lazy from filelock import FileLock

from steer import files, scratch

_CONVERTER_VERSION = "2"  # part of every cache key: increment it when the output of a conversion changes
_MAX_STEM_LENGTH = 50


class _OriginRecord(NamedTuple):
    origin: str  # a hub id, or the resolved path of a checkpoint or GGUF
    key: str  # the version of the origin's files
    size: int
    mtime_ns: int


def _get_record_path(entry: Path) -> Path:
    return entry.parent / "origins" / f"{entry.name}.json"


def get_entry(name: str, origin: str, sources: list[Path], quant: str, write: Callable[[Path], None]) -> Path:
    """Return the entry for the current version of `sources`. On a cache miss, `write` creates it."""
    stem = re.sub(r"[^\w.-]+", "-", name.rpartition("/")[2])[:_MAX_STEM_LENGTH]
    key = files.compute_fingerprint(sources, _CONVERTER_VERSION)
    entry = files.get_cache_directory() / f"{stem}-{key}.{quant}.gguf"
    if entry.exists():
        return entry
    (lock_directory := entry.parent / "locks").mkdir(parents=True, exist_ok=True)
    with FileLock(lock_directory / entry.name):
        if not entry.exists():
            with files.write_atomically(entry) as partial_path:
                write(partial_path)
                file_stat = partial_path.stat()
                _write_record(entry, _OriginRecord(origin, key, file_stat.st_size, file_stat.st_mtime_ns))
            with suppress(OSError):  # the new entry is valid even if a superseded one remains
                remove_entries(list_derived_entries(origin, except_key=key))
    return entry


def _write_record(entry: Path, record: _OriginRecord) -> None:
    (path := _get_record_path(entry)).parent.mkdir(exist_ok=True)
    with files.write_atomically(path) as partial_path:
        partial_path.write_text(json.dumps(record._asdict()))


def read_record(entry: Path) -> _OriginRecord | None:
    """Return the record of `entry`, or None unless steer wrote the file and it is unmodified."""
    with suppress(OSError, ValueError, TypeError):
        record = _OriginRecord(**json.loads(_get_record_path(entry).read_bytes()))
        file_stat = entry.lstat()
        if (record.size, record.mtime_ns) == (file_stat.st_size, file_stat.st_mtime_ns):
            return record
    return None


def list_derived_entries(origin: str, *, except_key: str | None = None) -> list[Path]:
    """Return the unmodified entries that were made from `origin`, directly or through other entries."""
    records = {entry: record for entry in sorted(list_entries()) if (record := read_record(entry))}
    derived = [
        entry for entry, record in records.items() if record.origin == origin and record.key != except_key
    ]
    for parent in derived:  # a breadth-first traversal: the list grows
        parent_origin = str(parent.resolve())
        derived += [
            entry
            for entry, record in records.items()
            if record.origin == parent_origin and entry not in derived
        ]
    return derived


def remove_entries(entries: list[Path]) -> None:
    """Remove `entries` and their records in reverse, so that an interruption orphans no derived entry."""
    for entry in reversed(entries):
        entry.unlink(missing_ok=True)
        _get_record_path(entry).unlink(missing_ok=True)


def remove_partial_files() -> None:
    """Remove the partial files of conversions and quantisations that were killed."""
    for pattern in (scratch.GLOB_PATTERN, ".*.gguf.????????.partial"):  # the second is release 0.1's
        scratch.remove_orphaned_files(files.get_cache_directory(), pattern)


def find_entry(path: Path) -> Path | None:
    """Return the entry that `path` resolves to, if it is in the cache."""
    return next((entry for entry in list_entries() if entry.resolve() == path.resolve()), None)


def list_entries() -> list[Path]:
    return list(files.get_cache_directory().glob("*.gguf"))
