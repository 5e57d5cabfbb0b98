"""Runs the manual's examples and compares their output with what the pages show."""

import contextlib
import copy
import io
import os
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import click
from conftest import every_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "models/README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMAND_PAGE = ROOT / "docs/commands.md"

# Kernels round differently on each CPU. A decimal, or a count with a thousands separator, may differ by
# this fraction or by one unit in its last digit. Other integers and all text must be equal.
RELATIVE_TOLERANCE = Decimal("0.02")
_MEASUREMENT = re.compile(r"(-?\d+(?:(?:,\d{3})+|(?:\.\d+)?e[-+]\d+|\.\d+))")
_BLOCK_OR_HEADING = re.compile(r"(?ms)^```(\w*)\n(.*?)^```|^#+ ")


@dataclass
class Example:
    language: str
    code: str
    expected: str = ""  # the `text` block that follows the code in the same section
    expected_offset: int = 0  # its index in the page


def parse_examples(markdown):
    """Find `sh` and `python` blocks. Of a `shell` block, only `scripts/steer demo` is run."""
    examples, current = [], None
    for match in _BLOCK_OR_HEADING.finditer(markdown):
        language, content = match.groups()
        if language == "text" and current:
            current.expected, current.expected_offset = content, match.start(2)
        current = None
        if language in ("sh", "python"):
            examples.append(current := Example(language, content))
        elif language == "shell" and re.search(r"(?m)^scripts/steer demo\b", content):
            examples.append(current := Example("sh", "steer demo\n"))
    return examples


def run_examples(examples):
    """Return each example's output. The `sh` blocks share a shell, and then the rest share a namespace."""
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        paths = [Path(directory, f".output-{index}") for index in range(len(examples))]
        script = "".join(
            f"{{\n{example.code}}} >{shlex.quote(str(path))} 2>&1\n"
            for example, path in zip(examples, paths, strict=True)
            if example.language == "sh"
        )
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"PATH": search_path, "COLUMNS": "80", "TTY_COMPATIBLE": "0"}
        process = subprocess.run(["bash", "-ec", script], env=environment, stdin=subprocess.DEVNULL)
        outputs = [path.read_text(encoding="utf-8") if path.exists() else "" for path in paths]
        assert process.returncode == 0, "".join(outputs)[-3000:]
        namespace = {}
        for index, example in enumerate(examples):
            if example.language == "python":
                with contextlib.redirect_stdout(io.StringIO()) as stdout:
                    exec(example.code, namespace)
                outputs[index] = stdout.getvalue()
    return outputs


def is_line_match(expected, actual):
    """Compare two lines, ignoring column widths, with measurements equal within the tolerance."""
    expected_parts, actual_parts = (
        _MEASUREMENT.split(re.sub("─+", "─", " ".join(line.split()))) for line in (expected, actual)
    )
    return expected_parts[::2] == actual_parts[::2] and all(
        map(_is_within_tolerance, expected_parts[1::2], actual_parts[1::2], strict=True)
    )


def _is_within_tolerance(expected_text, actual_text):
    expected, actual = (Decimal(text.replace(",", "")) for text in (expected_text, actual_text))
    last_digit_unit = Decimal(1).scaleb(expected.as_tuple().exponent)
    return abs(actual - expected) <= max(last_digit_unit, RELATIVE_TOLERANCE * abs(expected))


def find_missing_lines(expected, actual):
    """List the non-blank lines of `expected` that do not occur in `actual`, in order."""
    remaining, missing = actual.splitlines(), []
    for line in filter(str.strip, expected.splitlines()):
        index = next((index for index, each in enumerate(remaining) if is_line_match(line, each)), None)
        if index is None:
            missing.append(line)
        else:
            del remaining[: index + 1]
    return missing


def render_command_page():
    """Append each command's help to the page's introduction, without the options that it lists."""
    page = COMMAND_PAGE.read_text(encoding="utf-8").partition("\n## steer\n")[0]
    shared_options = set(re.findall(r"--[\w-]+", page))
    for name, original in every_command():
        command = copy.copy(original)
        command.params = [param for param in original.params if not shared_options & {*param.opts}]
        context = click.Context(command, None, name, terminal_width=100, help_option_names=[])
        page += f"\n## {name}\n\n```text\n{command.get_help(context)}\n```\n"
    return page
