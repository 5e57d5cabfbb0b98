"""The KV cache as a prefix trie, in which each node is one cell and each path is a sequence.

A node is keyed by its token and the interventions at its position. Sequences with a common prefix share its
nodes, whether those are computed already or still wait for a batch. A finished sequence stays cached until
its cells or its id are needed, least recently used first.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from steer.backend.config import MemoryType, ModelConfig
from steer.backend.context import Context, ContextCapacity
from steer.engine.request import ALL_BLOCKS, StepOutput, Variant


@dataclass(eq=False, slots=True)
class PrefixNode:
    key: int
    position: int
    sequence_ids: list[int]
    text_digest: bytes = b""  # of the tokens up to here, without their interventions
    unmodified_block_count: int = ALL_BLOCKS  # the least over the positions up to here
    children: dict[int, PrefixNode] = field(default_factory=dict)
    is_computed: bool = False


@dataclass(eq=False, slots=True)
class CachedSequence:
    id: int
    nodes: list[PrefixNode]
    computed_length: int
    reserved_cell_count: int  # for nodes that are not appended yet
    user_count: int = 1
    # What its prompt gave. A repeat of the prompt takes this, since a batch of one row rounds differently.
    prompt_output: tuple[PrefixNode, StepOutput] | None = None


class CachedPrefix(NamedTuple):
    nodes: Sequence[PrefixNode] = ()
    computed_length: int = 0
    source: CachedSequence | None = None  # holds all of `nodes`


class KVCacheManager:
    """`context` has a spare sequence id, so that a prefix can be copied before its source is evicted."""

    def __init__(self, context: Context, capacity: ContextCapacity, config: ModelConfig) -> None:
        self.context, self.capacity, self._config = context, capacity, config
        self._root = PrefixNode(0, -1, [])
        self._sequences: dict[int, CachedSequence] = {}
        self._idle_sequences: dict[int, CachedSequence] = {}  # least recently used first
        self.used_cell_count = 0  # with those that are reserved

    def clear_cache(self) -> None:
        self._root.children.clear()
        self._sequences.clear()
        self._idle_sequences.clear()
        self.used_cell_count = 0
        self.context.clear_memory()

    def find_longest_prefix(self, keys: Sequence[int], max_computed_length: int) -> CachedPrefix:
        """The reusable nodes for `keys`. Rows past `max_computed_length` are read, so must be pending."""
        nodes, node = list[PrefixNode](), self._root
        for key in keys:
            if not (child := node.children.get(key)) or (
                child.is_computed and len(nodes) == max_computed_length
            ):
                break
            nodes.append(node := child)
        if not nodes:
            return CachedPrefix()
        if not node.is_computed:
            source = self._sequences[node.sequence_ids[0]]
            return CachedPrefix(nodes, source.computed_length, source)
        # Recurrent state exists only at the end of a sequence, which may lie before the end of the match.
        is_recurrent = self._config.memory_type is not MemoryType.ATTENTION
        for length in range(len(nodes), 0, -1) if is_recurrent else [len(nodes)]:
            for sequence_id in nodes[length - 1].sequence_ids:
                if self._can_resume(self._sequences[sequence_id], length):
                    return CachedPrefix(nodes[:length], length, self._sequences[sequence_id])
        return CachedPrefix()

    def _can_resume(self, sequence: CachedSequence, length: int) -> bool:
        if self._config.memory_type is not MemoryType.ATTENTION:
            return sequence.computed_length == length
        window = self._config.sliding_window
        return not window or 0 <= self.context.get_first_position(sequence.id) <= max(0, length - window)

    def allocate_sequence(self, prefix: CachedPrefix, new_cell_count: int) -> CachedSequence | None:
        """A sequence that starts with `prefix` and can grow by `new_cell_count`, or None if none fits."""
        if len(self._sequences) - len(self._idle_sequences) >= self.capacity.sequence_count:
            return None
        sequence_id = next(index for index in range(len(self._sequences) + 1) if index not in self._sequences)
        sequence = CachedSequence(sequence_id, list(prefix.nodes), prefix.computed_length, new_cell_count)
        self._sequences[sequence_id] = sequence
        self.used_cell_count += new_cell_count
        for node in prefix.nodes:
            node.sequence_ids.append(sequence_id)
        if prefix.source and prefix.computed_length:
            self.context.copy_prefix(prefix.source.id, sequence_id, prefix.computed_length)
        while self._is_over_capacity():
            if not self._idle_sequences:
                self._evict_sequence(sequence)
                return None
            self._evict_sequence(next(iter(self._idle_sequences.values())))
        return sequence

    def _is_over_capacity(self) -> bool:
        return (
            self.used_cell_count > self.capacity.cell_count
            or len(self._sequences) > self.capacity.sequence_count
        )

    def append_node(self, sequence: CachedSequence, token: int, variant: Variant) -> PrefixNode:
        """Use one of the sequence's reserved cells. A sibling with the same key can no longer be matched."""
        parent = self._get_last_node(sequence)
        node = PrefixNode(
            variant.compute_row_key(token),
            len(sequence.nodes),
            [sequence.id],
            hashlib.blake2b(b"%d %b" % (token, parent.text_digest), digest_size=16).digest(),
            min(parent.unmodified_block_count, variant.unmodified_block_count),
        )
        parent.children[node.key] = node
        sequence.nodes.append(node)
        sequence.reserved_cell_count -= 1
        return node

    def mark_computed(self, node: PrefixNode) -> None:
        node.is_computed = True
        for sequence_id in node.sequence_ids:
            self._sequences[sequence_id].computed_length = node.position + 1

    def release_sequence(self, sequence: CachedSequence) -> None:
        """Drop one user. After the last, the computed nodes stay cached until they are evicted."""
        sequence.user_count -= 1
        if not sequence.user_count:
            self._truncate_sequence(sequence, sequence.computed_length)
            self._idle_sequences[sequence.id] = sequence

    def evict_idle_sequences(self) -> None:
        for sequence in list(self._idle_sequences.values()):
            self._evict_sequence(sequence)

    def _evict_sequence(self, sequence: CachedSequence) -> None:
        self._truncate_sequence(sequence, 0)
        self._idle_sequences.pop(sequence.id, None)
        del self._sequences[sequence.id]
        self.context.remove_sequence(sequence.id)

    def _truncate_sequence(self, sequence: CachedSequence, length: int) -> None:
        self.used_cell_count -= sequence.reserved_cell_count
        sequence.reserved_cell_count = 0
        while len(sequence.nodes) > length:
            node = sequence.nodes.pop()
            node.sequence_ids.remove(sequence.id)
            if not node.sequence_ids:
                self.used_cell_count -= 1
                siblings = self._get_last_node(sequence).children
                if siblings.get(node.key) is node:
                    del siblings[node.key]

    def _get_last_node(self, sequence: CachedSequence) -> PrefixNode:
        return sequence.nodes[-1] if sequence.nodes else self._root
