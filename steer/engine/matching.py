"""Evaluates NodeMatchers in the eval callback, which offers every node of every batch."""

from collections import defaultdict
from collections.abc import Iterable

from steer.architectures.sites import HookPoint
from steer.backend.graph_node import GraphNode
from steer.graph.layout import GraphLayout

type _ByName = dict[bytes, HookPoint]


class HookPointMatcher:
    def __init__(self, layout: GraphLayout, hook_points: Iterable[HookPoint]) -> None:
        self._by_own_name: _ByName = {}
        self._by_op_and_path: dict[int, dict[tuple[int, ...], _ByName]] = defaultdict(
            lambda: defaultdict(dict)
        )
        for hook_point in hook_points:
            name, path, op_code = layout.get_node(hook_point).matcher
            by_name = self._by_own_name if op_code is None else self._by_op_and_path[op_code][path]
            by_name[name.encode()] = hook_point

    def match_node(self, node: GraphNode) -> HookPoint | None:
        if self._by_op_and_path and node.op in self._by_op_and_path:
            for path, by_name in self._by_op_and_path[node.op].items():
                if hook_point := by_name.get(node.get_ancestor_name(path)):
                    return hook_point
        return self._by_own_name.get(node.name)
