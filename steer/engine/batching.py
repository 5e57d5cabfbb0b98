"""Which pending rows form the next batch.

The eval callback is told nothing about the rows that it sees. So a batch must be one that llama.cpp computes
whole and in the given order, without splitting it into micro-batches.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from steer.architectures.sites import HookPoint
from steer.backend.context import MAX_BATCH_ROWS
from steer.engine.kv_cache import PrefixNode
from steer.engine.request import BlockInput, CaptureBuffer, Request, Variant

# From 64 rows up, llama.cpp's CPU flash attention uses a tiled kernel, which rounds differently.
_MAX_UNTILED_ROWS = 63


@dataclass(eq=False, slots=True)
class Row:
    """A trie node that waits for a batch, and who reads it."""

    node: PrefixNode
    token: int
    variant: Variant
    is_output: bool = False
    block_input: BlockInput | None = None
    shared_block_count: int = 0  # in this many blocks, its states equal those of an earlier row of its batch
    captures: list[tuple[Request, CaptureBuffer, int]] = field(
        default_factory=list
    )  # with the buffer's index
    ending_runs: list[tuple[Request, int]] = field(default_factory=list)  # with the run's index


@dataclass(frozen=True, eq=False)
class Read:
    """Copy some rows of a batch at a hook point. With no rows, the graph still runs up to that point."""

    hook_point: HookPoint
    row_indices: list[int]


def choose_row_limit(requests: Iterable[Request]) -> int:
    """Generation from short prompts keeps the attention kernel that each prompt gets alone."""
    is_untiled = all(
        request.sampler and len(run.tokens) <= _MAX_UNTILED_ROWS
        for request in requests
        for run in request.runs
    )
    return _MAX_UNTILED_ROWS if is_untiled else MAX_BATCH_ROWS


def limit_reused_length(prompt_length: int, cached_prompt_length: int) -> int:
    """How much of another prompt's prefix to reuse, so that each row gets its uncached kernel."""
    is_tiled = prompt_length > _MAX_UNTILED_ROWS
    if is_tiled != (cached_prompt_length > _MAX_UNTILED_ROWS):
        return 0
    return prompt_length - 1 - (_MAX_UNTILED_ROWS if is_tiled else 0)


def select_attention_rows(pending: Iterable[Row], max_rows: int, max_outputs: int) -> list[Row]:
    """The oldest rows. With attention alone, llama.cpp takes any rows in which parents precede children."""
    rows, output_count = list[Row](), 0
    for row in pending:
        output_count += row.is_output
        if len(rows) == max_rows or output_count > max_outputs:
            break
        rows.append(row)
    return rows


def select_recurrent_rows(
    pending: Iterable[Row], max_rows: int, max_outputs: int, max_chains: int
) -> list[Row]:
    """Chains of equal length on disjoint sets of sequences, concatenated, as recurrent memory requires."""
    chains: dict[tuple[int, ...], list[Row]] = {}
    used_ids: set[int] = set()
    for row in pending:
        ids = tuple(row.node.sequence_ids)
        if ids in chains:
            chains[ids].append(row)
        elif used_ids.isdisjoint(ids):
            chains[ids] = [row]
            used_ids.update(ids)
    by_length = sorted(chains.values(), key=len, reverse=True)[: min(max_chains, max_rows, max_outputs)]
    count = max(range(1, len(by_length) + 1), key=lambda count: count * len(by_length[count - 1]))
    selected = by_length[:count]
    length = min(len(selected[-1]), max_rows // count)
    while sum(row.is_output for chain in selected for row in chain[:length]) > max_outputs:
        length //= 2
    return [row for chain in selected for row in chain[:length]]
