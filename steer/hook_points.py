"""A caller's site and layers, as the hook points of one model."""

from collections import defaultdict
from collections.abc import Iterable

from steer.architectures.sites import CAPTURE_SITES, HookPoint, Site
from steer.errors import InputError
from steer.graph.layout import GraphLayout

type Layers = int | Iterable[int] | None


def resolve_layers(layer_count: int, layers: Layers = None) -> tuple[int, ...]:
    """Sorted zero-based layers; by default all. Negative numbers count from the end."""
    if layers is None:
        return tuple(range(layer_count))
    resolved = set()
    for layer in layers if isinstance(layers, Iterable) else [layers]:
        if not -layer_count <= layer < layer_count:
            raise InputError(f"there is no layer {layer}: this model has layers 0 to {layer_count - 1}")
        resolved.add(layer % layer_count)
    if not resolved:
        raise InputError("no layers were given")
    return tuple(sorted(resolved))


def list_hook_points(layout: GraphLayout, layer_count: int, site: str, layers: Layers) -> list[HookPoint]:
    if site not in CAPTURE_SITES:
        raise InputError(f"unknown site {site!r}; choose from {', '.join(CAPTURE_SITES)}")
    resolved = resolve_layers(layer_count, 0 if site == Site.EMBED and layers is None else layers)
    if site == Site.EMBED and resolved != (0,):
        raise InputError("the site embed is the input to block 0, so layers cannot select another block")
    hook_points = [HookPoint(Site(site), layer) for layer in resolved]
    layers_by_shape = defaultdict(list)
    for hook_point in hook_points:
        node = layout.get_node(hook_point)
        layers_by_shape[node.head_count if site == Site.PATTERN else node.width].append(hook_point.layer)
    if len(layers_by_shape) > 1:
        groups = "; ".join(f"{size} at layers {group}" for size, group in layers_by_shape.items())
        raise InputError(f"the size of {site} differs between layers ({groups}); choose layers of one size")
    return hook_points
