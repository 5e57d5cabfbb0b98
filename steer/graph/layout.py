"""GraphLayout: where each site is in one model's graph, and what the self-check found to work on it."""

import json
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple, Self

from steer.architectures.sites import LOGITS, HookPoint, Site
from steer.errors import UnsupportedError
from steer.graph.matcher import NodeMatcher
from steer.graph.steps import Step


class Capability(StrEnum):
    TOKEN_EMBEDDING = "token_embedding"  # the stored rows are in the stream's own basis
    UNEMBEDDING = "unembedding"  # W_U reads the stream's own basis
    LOGIT_LENS = "logit_lens"  # numpy reproduces the logits from the last block's output
    NATIVE_CONTROL_VECTOR = "native_control_vector"  # llama.cpp adds a vector to each block's output
    OUTPUT_SELECTION = "output_selection"  # if not, logits are right only if every row is an output
    SHARED_BATCHES = "shared_batches"  # sequences can share a batch and a prefix
    ADDITIVE_BLOCKS = "additive_blocks"  # each block's output is its input plus attn_out and mlp_out
    BLOCK_SKIPPING = "block_skipping"  # the graph can start at any block, from the residual stream before it
    SHARED_PRODUCTS = "shared_products"  # rows with equal states can share the product with a block's weight


_REFUSALS = frozendict({
    Capability.TOKEN_EMBEDDING: "this {} model's token embeddings do not enter the residual stream directly",
    Capability.UNEMBEDDING: "this {} model's W_U does not read the residual stream directly",
    Capability.LOGIT_LENS: "this {} model's final norm and logits cannot be reproduced outside llama.cpp",
    Capability.NATIVE_CONTROL_VECTOR: "llama.cpp ignores control vectors on some or all blocks of {} models",
})  # fmt: skip


class SiteNode(NamedTuple):
    matcher: NodeMatcher
    width: int
    is_pruned: bool  # it holds only the batch's output rows
    # Hyper-connections hold each token's streams together. AltUp holds all tokens of each stream together.
    stream_count: int = 1
    stream_order: Literal["by_token", "by_stream"] = "by_token"
    head_count: int = 0
    # From heads or neurons to their write; from the last block to the final norm; from there to the logits.
    steps: tuple[Step, ...] | None = None


@dataclass(frozen=True)
class GraphLayout:
    architecture: str
    nodes: dict[HookPoint, SiteNode] = field(default_factory=dict)
    capabilities: frozenset[Capability] = frozenset()

    @property
    def final_norm_steps(self) -> tuple[Step, ...] | None:
        return self.nodes[max(point for point in self.nodes if point.site == Site.RESID)].steps

    def needs_output_row(self, hook_point: HookPoint) -> bool:
        return hook_point == LOGITS or self.get_node(hook_point).is_pruned

    def require_capability(self, capability: Capability) -> None:
        if capability not in self.capabilities:
            raise UnsupportedError(_REFUSALS[capability].format(self.architecture))

    def get_node(self, hook_point: HookPoint) -> SiteNode:
        """Raises `UnsupportedError` if the model lacks the site, or it could not be located."""
        if hook_point in self.nodes:
            return self.nodes[hook_point]
        site, layer = hook_point
        if HookPoint(Site.RESID, 0) not in self.nodes:
            raise UnsupportedError(
                f"the {self.architecture} architecture has no residual stream to read or steer"
            )
        layers = sorted(point.layer for point in self.nodes if point.site == site)
        scope = f"block {layer} of this" if layers else "this"
        reasons = {
            Site.HEADS: "no attention whose heads are projected straight into the residual stream",
            Site.PATTERN: "no attention pattern over positions",
            Site.NEURONS: "a mixture of experts or no plain MLP",
        }
        reason = reasons.get(site, "no such tensor that is added once to a single residual stream")
        available = f"; layers {layers} have {site}" if layers else ""
        raise UnsupportedError(f"{scope} {self.architecture} model has {reason}, so no {site}{available}")

    def to_json(self) -> str:
        return json.dumps([self.architecture, list(self.nodes.items()), sorted(self.capabilities)])

    @classmethod
    def from_json(cls, text: str) -> Self:
        architecture, entries, capabilities = json.loads(text)
        nodes = {}
        for (site, layer), ((name, path, op_code), *fields, steps) in entries:
            node = SiteNode(NodeMatcher(name, tuple(path), op_code), *fields)
            parsed_steps = None if steps is None else tuple(Step(*step) for step in steps)
            nodes[HookPoint(Site(site), layer)] = node._replace(steps=parsed_steps)
        return cls(architecture, nodes, frozenset(map(Capability, capabilities)))
