"""The user's corrections, in one SQLite file. It holds only text, so it works with any model.

Each write is one transaction, so a killed process or a second writer loses nothing. Each read goes to the
file, so it sees what other processes wrote.
"""

import json
import sqlite3
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from steer import files, limits
from steer.corrections.correction import Correction
from steer.corrections.names import normalize_sentence
from steer.errors import InputError
from steer.files import PathLike
from steer.validation import ArgumentError, validate_arguments

FORMAT_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"STRC")
_LOCK_TIMEOUT_SECONDS = 60
_MAX_ID = 2**63 - 1
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE corrections (prompt TEXT NOT NULL, target TEXT NOT NULL, subject TEXT NOT NULL, "
    "aliases TEXT NOT NULL, id INTEGER PRIMARY KEY AUTOINCREMENT, normalized_prompt TEXT NOT NULL UNIQUE)",
    "CREATE TABLE names (name TEXT NOT NULL, id INTEGER NOT NULL REFERENCES corrections ON DELETE CASCADE, "
    "PRIMARY KEY (name, id)) WITHOUT ROWID",
    "CREATE INDEX names_by_id ON names (id)",
)
_COLUMNS = "prompt, target, subject, aliases, id"


class Corrections:
    """A store of corrections. Apply it with `Steering(corrections=...)`. Iterating gives each `Correction`.

    Args:
        path: Its file, which the first write creates. By default, the store is in memory.

    Raises:
        InputError: The file is not a store of corrections, has a newer format, or cannot be read or written.
    """

    @validate_arguments
    def __init__(self, path: PathLike | None = None) -> None:
        self.path = None if path is None else files.expand_home(path).absolute()
        self._connection: sqlite3.Connection | None = None
        self._lock = threading.Lock()
        self._select_rows("SELECT 1")

    @classmethod
    @validate_arguments
    def load(cls, path: PathLike) -> Corrections:
        """The store at `path`. Raises `InputError` if there is none."""
        if not files.expand_home(path).exists():
            raise InputError(f"{path}: no such corrections file")
        return cls(path)

    @classmethod
    def parse_argument(cls, value: object, name: str) -> Corrections:
        raise ArgumentError(name, "a Corrections store, such as Corrections.load(path)", value)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the file. A later call opens it again."""
        with self._lock:
            if self._connection and self.path:
                self._connection.close()
                self._connection = None

    def __repr__(self) -> str:
        return f"<Corrections in {self.path or 'memory'}>"

    def __bool__(self) -> bool:
        return True  # an empty store is still a steering option, and may be filled later

    def __len__(self) -> int:
        return sum(count for [count] in self._select_rows("SELECT count(*) FROM corrections"))

    def __iter__(self) -> Iterator[Correction]:
        return map(self._parse_row, self._select_rows(f"SELECT {_COLUMNS} FROM corrections ORDER BY id"))

    @validate_arguments
    def add(
        self, prompt: str, target: str, *, subject: str | None = None, aliases: Sequence[str] = ()
    ) -> Correction:
        """Store one correction, and return it with its `id`. The arguments are those of `Correction`."""
        return self.add_many([Correction(prompt, target, subject, aliases)])[0]

    @validate_arguments
    def add_many(self, corrections: Iterable[Correction]) -> list[Correction]:
        """Store all of `corrections` or none, and return them with their ids.

        A `Case` or a (prompt, target) tuple may stand for each. It replaces any earlier one with the same
        prompt, ignoring letter case and final punctuation.
        """
        corrections = list(corrections)
        limits.check_count(len(corrections), limits.MAX_ROWS, "corrections in one import")
        with self._begin_write() as connection:
            added = [_insert_correction(connection, correction) for correction in corrections]
        return list({normalize_sentence(correction.prompt): correction for correction in added}.values())

    @validate_arguments
    def remove(self, ids: int | Sequence[int]) -> list[Correction]:
        """Delete the corrections with `ids`, and return them. If one is not stored, none is deleted."""
        removed: list[Correction] = []
        with self._begin_write() as connection:
            for correction_id in dict.fromkeys([ids] if isinstance(ids, int) else ids):
                statement = f"DELETE FROM corrections WHERE id = ? RETURNING {_COLUMNS}"
                rows = (
                    0 < correction_id <= _MAX_ID and connection.execute(statement, [correction_id]).fetchall()
                )
                if not rows:
                    raise InputError(f"there is no correction {correction_id} in {self.path or 'this store'}")
                removed += map(self._parse_row, rows)
        return removed

    def find_by_names(self, names: Iterable[str]) -> dict[str, list[Correction]]:
        """For each of the normalised `names` that is a subject or an alias, its corrections, oldest first."""
        rows = self._select_rows(
            f"SELECT name, {_COLUMNS} FROM names JOIN corrections USING (id) "
            "WHERE name IN (SELECT value FROM json_each(?)) ORDER BY id",
            json.dumps(list(names)),
        )
        found = defaultdict(list)
        for name, *row in rows:
            found[name].append(self._parse_row(row))
        return dict(found)

    def _parse_row(self, row: Sequence[Any]) -> Correction:
        prompt, target, subject, aliases, correction_id = row
        try:
            return Correction(prompt, target, subject, json.loads(aliases), correction_id)
        except ValueError as error:
            raise InputError(f"{self.path}: correction {correction_id} is damaged: {error}") from None

    def _select_rows(self, statement: str, *parameters: str) -> list[Any]:
        if self.path and not self.path.exists():
            return []
        with self._open_connection() as connection:
            return (
                connection.execute(statement, parameters).fetchall() if self._has_schema(connection) else []
            )

    @contextmanager
    def _begin_write(self) -> Iterator[sqlite3.Connection]:
        if self.path:
            files.check_output_path(self.path)
        with self._open_connection() as connection, connection:  # commits, or rolls back after an exception
            connection.execute("BEGIN IMMEDIATE")
            for statement in () if self._has_schema(connection) else _SCHEMA:
                connection.execute(statement)
            yield connection

    @contextmanager
    def _open_connection(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                if not self._connection:
                    self._connection = sqlite3.connect(
                        self.path or ":memory:",
                        timeout=_LOCK_TIMEOUT_SECONDS,
                        isolation_level=None,
                        check_same_thread=False,
                    )
                    weakref.finalize(self, self._connection.close)
                    self._connection.execute("PRAGMA foreign_keys = ON")
                yield self._connection
        except sqlite3.Error as error:
            raise InputError(f"cannot use {self.path} as a store of corrections: {error}") from None

    def _has_schema(self, connection: sqlite3.Connection) -> bool:
        """False for an empty file, which is what a kill during the first write leaves."""
        application_id, version, table_count = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_schema) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if table_count and application_id != _APPLICATION_ID:
            raise InputError(f"cannot use {self.path} as a store of corrections: it is another database")
        if table_count and version > FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format {version}, which is newer than {FORMAT_VERSION}; upgrade steer"
            )
        return bool(table_count)


def _insert_correction(connection: sqlite3.Connection, correction: Correction) -> Correction:
    texts = correction.prompt, correction.target, correction.subject, json.dumps(correction.aliases)
    [correction_id] = connection.execute(
        "REPLACE INTO corrections VALUES (?, ?, ?, ?, NULL, ?) RETURNING id",
        [*texts, normalize_sentence(correction.prompt)],
    ).fetchone()
    connection.executemany(
        "INSERT INTO names VALUES (?, ?)", [(name, correction_id) for name in correction.name_forms]
    )
    return replace(correction, id=correction_id)
