"""The buffers of a context's KV cache and recurrent state. The C API reports them only in its log."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_BUFFER_LINE = re.compile(rb": +(\S+) (KV|RS|DSV4 .* state) buffer size = +([\d.]+) MiB")


class CacheBuffer(NamedTuple):
    byte_count: float  # to the nearest 0.01 MiB
    is_on_host: bool
    grows_with_cells: bool
    grows_with_sequences: bool


def parse_cache_buffers(log_lines: Sequence[bytes]) -> list[CacheBuffer]:
    """`log_lines` are those of one `llama_init_from_model`."""
    buffers = [match.groups() for line in log_lines if (match := _BUFFER_LINE.search(line))]
    # DeepSeek V4 gives each sequence cells of its own, even in a unified cache.
    has_streams = any(kind.startswith(b"DSV4") for _, kind, _ in buffers)
    return [
        CacheBuffer(float(size) * 2**20, name.startswith(b"CPU"), kind == b"KV", kind != b"KV" or has_streams)
        for name, kind, size in buffers
    ]
