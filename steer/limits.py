"""Input limits, set well above normal use, so that a mistake fails early instead of exhausting resources."""

import shutil
from pathlib import Path

from steer import memory
from steer.errors import LimitError

MAX_FILE_BYTES = 64 * 2**20  # a data or vector file
MAX_ROWS = 200_000  # pairs, cases or baselines in a file
MAX_PROMPT_CHARACTERS = 1_000_000
MAX_WORD_CHARACTERS = 4096  # llama.cpp splits words with a recursive regex, which a longer run can overflow
MAX_SWEEP_SETTINGS = 1000
MAX_RESULT_TOKENS = 2_000_000  # tokens listed in one result
MAX_PATCH_TOKENS = 5_000_000  # tokens run for one patching grid


def check_count(count: int, limit: int, description: str) -> None:
    """Raise LimitError if `count` exceeds `limit`. `description` is a plural noun phrase."""
    if count > limit:
        raise LimitError(f"too many {description}: {count:,}, and the limit is {limit:,}")


def format_bytes(byte_count: float) -> str:
    """Format `byte_count` in decimal gigabytes or megabytes."""
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:.0f} MB"


def check_available_memory(byte_count: int, description: str) -> None:
    """Raise LimitError unless `byte_count` bytes of memory are available."""
    if byte_count > (free_bytes := memory.get_available_bytes()):
        raise LimitError(
            f"{description} needs {format_bytes(byte_count)} of memory, "
            f"and {format_bytes(free_bytes)} is available"
        )


def check_disk_space(byte_count: int, directory: Path, description: str) -> None:
    """Raise LimitError unless the file system of `directory` has `byte_count` bytes free."""
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise LimitError(
            f"{description} needs {format_bytes(byte_count)} of disk in {directory}, "
            f"and {format_bytes(free_bytes)} is free"
        )
