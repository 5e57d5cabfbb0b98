"""Runs every check on a random model of every architecture, and rewrites the table in docs/architectures.md.

Usage: python tests/architecture_table.py [NAME...]. With names, it only prints their outcomes.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections import defaultdict
from pathlib import Path

import architecture_checks
import random_models

import steer

PAGE = Path(__file__).parents[1] / "docs" / "architectures.md"
COLUMNS = frozendict(
    lens="Lens",
    logit_lens="Logit lens",
    steering="Train, steer",
    stock_vector="Stock vector",
    patching="Patch",
    sublayers="Sub-layers",
    heads="Heads",
    attention="Attention",
    neurons="Neurons",
)
_TABLE = re.compile(r"^\| Architectures \|.*?\n(?=[^|])", re.MULTILINE | re.DOTALL)


def run_checks(name, directory):
    """The checks that pass, or None if the model is refused. A wrong result raises."""
    try:
        subject = architecture_checks.Subject(random_models.write_model(name, directory / f"{name}.gguf"))
    except steer.UnsupportedError:
        return None
    try:
        return {key for key, check in architecture_checks.CHECKS.items() if _is_supported(check, subject)}
    finally:
        subject.close()


def _is_supported(check, subject):
    try:
        check(subject)
    except steer.UnsupportedError:
        return False
    return True


def format_cells(passed):
    return tuple("yes" if key in (passed or ()) else "–" for key in COLUMNS)


def read_table():
    """The page's cells for each architecture."""
    rows = [line.strip("| ").split(" | ") for line in _TABLE.search(PAGE.read_text())[0].splitlines()[2:]]
    return {name: tuple(cells) for names, *cells in rows for name in re.findall(r"`(.+?)`", names)}


def _render_table(outcomes):
    groups = defaultdict(list)
    for name, passed in outcomes.items():
        if passed is not None:
            groups[format_cells(passed)].append(f"`{name}`")
    ordered = sorted(groups.items(), key=lambda group: (group[0].count("–"), -len(group[1])))
    counts = [
        str(sum(key in passed for name, passed in outcomes.items() if passed and "+" not in name))
        for key in COLUMNS
    ]
    rows = [
        ["Architectures", *COLUMNS.values()],
        ["---"] * (len(COLUMNS) + 1),
        *([", ".join(names), *cells] for cells, names in ordered),
        [
            f"Of the {sum(bool(passed) for name, passed in outcomes.items() if '+' not in name)} that load",
            *counts,
        ],
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _report_checks(name, connection):
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STEER_CACHE"] = directory
        try:
            connection.send(run_checks(name, Path(directory)))
        except Exception:
            traceback.print_exc()
            sys.exit(1)


def main(names):
    """Each model has its own process, so that an abort is reported like a wrong result."""
    outcomes, failures, context = {}, [], multiprocessing.get_context("fork")
    for name in names or random_models.list_fixtures():
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_report_checks, args=(name, sender))
        process.start()
        process.join()
        if process.exitcode:
            failures.append(name)
            print(f"{name}: FAILED with status {process.exitcode}", flush=True)
            continue
        outcomes[name] = passed = receiver.recv()
        refused = ["to load"] if passed is None else sorted(architecture_checks.CHECKS.keys() - passed)
        print(f"{name}: refuses {', '.join(refused) or 'nothing'}", flush=True)
    if failures:
        sys.exit(f"Wrong or aborted: {', '.join(failures)}")
    if not names:
        PAGE.write_text(_TABLE.sub(lambda _: _render_table(outcomes), PAGE.read_text()))


if __name__ == "__main__":
    main(sys.argv[1:])
