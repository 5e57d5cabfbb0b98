"""A recorded compute graph: its structure, without its values."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

VIEW_OPS = frozenset({"RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE", "CONT", "CPY"})
_BLOCK_WEIGHT = re.compile(r"blk\.(\d+)\.")


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    name: str
    op: str  # as `ggml_op_desc` names it; "NONE" for a weight, an input or a cache
    op_code: int
    shape: tuple[int, ...]  # ggml's four dimensions, innermost first
    sources: tuple[Node, ...]
    parameters: tuple[float, ...]  # the op's first two, such as a scale and a bias, or an epsilon
    is_weight: bool  # a tensor of the model file

    @property
    def row_count(self) -> int:
        return math.prod(self.shape[1:])


class Trace(NamedTuple):
    """One batch's nodes, in the order of computation."""

    nodes: list[Node]
    token_count: int
    output_count: int


def parse_block_index(weight_name: str) -> int | None:
    """None for a weight outside the blocks."""
    return int(match[1]) if (match := _BLOCK_WEIGHT.match(weight_name)) else None


def strip_row_selection(node: Node) -> Node:
    """The node whose output rows `node` selects or reshapes, or else `node`."""
    while node.op in ("GET_ROWS", "RESHAPE") and (source := node.sources[0]).op != "NONE":
        if source.shape[0] != node.shape[0]:
            break
        node = source
    return node
