"""Selection of the layers that have a capture site."""

from steer.architectures.sites import HookPoint, Site
from steer.model import Layers, Model


def select_layers_with_site(model: Model, site: str, layers: Layers) -> tuple[int, ...]:
    """The requested layers that have `site`. Raises `UnsupportedError` if none does."""
    requested = model.resolve_layers(layers)
    available = tuple(layer for layer in requested if HookPoint(Site(site), layer) in model.layout.nodes)
    model.layout.get_node(HookPoint(Site(site), (available or requested)[0]))
    return available
