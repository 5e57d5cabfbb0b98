"""Recognises a node in later graphs. Many nodes have no name, or share one, and addresses change."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from steer.graph.node import Node, Trace

_GENERATED_NAME = re.compile(r"(node|leaf)_\d+| |$")  # these follow the node's index or its parent's name
_MAX_PATH_LENGTH = 5


class NodeMatcher(NamedTuple):
    """Matches a node from which following `src[i]`, for each i in `path`, reaches the tensor `name`."""

    name: str
    path: tuple[int, ...] = ()
    op_code: int | None = None  # None matches any op, and requires an empty path


def _list_candidates(node: Node) -> Iterator[NodeMatcher]:
    """Shortest paths first, since a path cannot cross from one backend's split into another's."""
    if not _GENERATED_NAME.match(node.name):
        yield NodeMatcher(node.name)
    frontier: list[tuple[Node, tuple[int, ...]]] = [(node, ())]
    for _ in range(_MAX_PATH_LENGTH + 1):
        for ancestor, path in sorted(frontier, key=lambda entry: not entry[0].is_weight):
            if not _GENERATED_NAME.match(ancestor.name):
                yield NodeMatcher(ancestor.name, path, node.op_code)
        frontier = [
            (source, (*path, index))
            for ancestor, path in frontier
            for index, source in enumerate(ancestor.sources)
        ]


class GraphIndex:
    """Evaluates matchers on one trace."""

    def __init__(self, trace: Trace) -> None:
        self._by_name: dict[str, set[Node]] = defaultdict(set)
        self._consumers: dict[tuple[Node, int], list[Node]] = defaultdict(list)
        for node in trace.nodes:
            self._by_name[node.name].add(node)
            for index, source in enumerate(node.sources):
                self._by_name[source.name].add(source)
                self._consumers[source, index].append(node)

    def find_nodes(self, matcher: NodeMatcher) -> list[Node]:
        nodes = list(self._by_name[matcher.name])
        for index in reversed(matcher.path):
            nodes = [consumer for node in nodes for consumer in self._consumers[node, index]]
        return [node for node in nodes if matcher.op_code in (None, node.op_code)]


def choose_matcher(node: Node, indices: Sequence[GraphIndex]) -> NodeMatcher | None:
    """The simplest matcher of `node` that finds exactly one node, of its width, in each of the graphs."""
    for matcher in _list_candidates(node):
        if all([each.shape[0] for each in index.find_nodes(matcher)] == [node.shape[0]] for index in indices):
            return matcher
    return None
