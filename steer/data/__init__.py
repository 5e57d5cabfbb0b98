"""Built-in text and examples. The words in `axes.csv` are the paper's; the rest was written for steer."""

from pathlib import Path


def get_path(filename: str) -> Path:
    """Return the path of a packaged data file."""
    return Path(__file__).with_name(filename)


def read_lines(filename: str) -> list[str]:
    """Read the lines of a packaged data file."""
    return get_path(filename).read_text(encoding="utf-8").splitlines()
