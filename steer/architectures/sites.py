"""The points of the forward pass at which activations are captured or modified."""

from enum import StrEnum
from typing import NamedTuple


class Site(StrEnum):
    """A type of activation, named as in TransformerLens where it has an equivalent."""

    RESID = "resid"  # the residual stream after a block
    EMBED = "embed"  # the residual stream before the first block
    ATTN_OUT = "attn_out"
    MLP_OUT = "mlp_out"
    HEADS = "heads"  # the attention heads' outputs, before the output projection
    NEURONS = "neurons"  # the MLP's activations, before the down projection
    PATTERN = "pattern"  # the attention probabilities
    FINAL_NORM = "final_norm"  # the hidden state after the final norm
    LOGITS = "logits"


class HookPoint(NamedTuple):
    """A site in one block."""

    site: Site
    layer: int = 0


FINAL_NORM = HookPoint(Site.FINAL_NORM)
LOGITS = HookPoint(Site.LOGITS)

# The sites that a user can request by name.
CAPTURE_SITES = (Site.RESID, Site.EMBED, Site.ATTN_OUT, Site.MLP_OUT, Site.HEADS, Site.NEURONS, Site.PATTERN)
