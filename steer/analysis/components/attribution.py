"""Each component's contribution to a contrast, projected on a direction."""

from collections.abc import Sequence

import numpy as np

from steer.analysis import captions, gate
from steer.analysis.components.results import (
    Component,
    ComponentRecord,
    ComponentResult,
    HeadResult,
    LayerSummary,
    NeuronResult,
    SublayerRecord,
    SublayerResult,
)
from steer.analysis.lens import compute_lens_records
from steer.analysis.pairing import compute_difference
from steer.analysis.readout import compute_readouts
from steer.analysis.sites import select_layers_with_site
from steer.architectures.sites import HookPoint, Site
from steer.arrays import Array, find_top_indices, normalize_rows, stack_padded
from steer.engine.request import Run
from steer.errors import InputError
from steer.graph.layout import Capability
from steer.graph.steps import Step, center_rows, linearize_steps
from steer.lora.adapter import LoraIntervention
from steer.model import Layers, Model
from steer.states import States
from steer.steering.vector import ControlVector
from steer.words import Word

type Along = Word | ControlVector | Sequence[float] | None


_COMPONENT_TYPES = frozendict(head=(Site.HEADS, HeadResult), neuron=(Site.NEURONS, NeuronResult))
_TOP_COMPONENT_COUNT = 10


def attribute_to_sublayers(
    model: Model, runs: Sequence[Run], layers: Layers, along: Along, top: int, track: Sequence[Word]
) -> SublayerResult:
    """A record for the attention write and the MLP write of each layer."""
    resolved_layers, nodes = model.resolve_layers(layers), model.layout.nodes
    groups = [
        group
        for site in (Site.RESID, Site.ATTN_OUT, Site.MLP_OUT)
        if (group := [point for layer in resolved_layers if (point := HookPoint(site, layer)) in nodes])
    ]
    if len(groups) < 2:
        model.layout.get_node(HookPoint(Site.ATTN_OUT, resolved_layers[0]))
    resid, *site_states = map(compute_difference, model.capture_groups(runs, groups))
    # A block with only one of the sublayers writes nothing at the other.
    writes = {site: np.zeros_like(resid.values[:, 0]) for site in ("attn_out", "mlp_out")}
    records = []
    for states in site_states:
        writes[states.site][np.isin(resolved_layers, states.layers)] = states.values[:, 0]
        for record in compute_lens_records(model, states, top=top, track=track):
            projection = states.layer(record.layer)[0] @ _resolve_direction(model, along, resid, record.layer)
            records.append(SublayerRecord(**vars(record), along=float(projection)))
    notes = _build_notes(model, resid, [*track, along])
    if Capability.ADDITIVE_BLOCKS not in model.layout.capabilities:
        notes.append(
            "This model's blocks also rescale the stream or add to it, so these writes do not sum to it."
        )
    return SublayerResult(
        title=_build_title("sublayer", resid),
        records=sorted(records, key=lambda record: record.layer),
        notes=notes,
        provenance=model.provenance,
        f_star=gate.compute_f_star(model.unembedding),
        bar=gate.compute_threshold(model.unembedding),
        states=resid,
        attn_out=writes["attn_out"],
        mlp_out=writes["mlp_out"],
    )


def attribute_to_components(
    model: Model,
    runs: Sequence[Run],
    kind: str,
    layers: Layers,
    along: Along,
    top: int,
    track: Sequence[Word],
) -> ComponentResult:
    """A record for every head, or each layer's top ten neurons, in descending order of projection."""
    (site, result_type), is_head = _COMPONENT_TYPES[kind], kind == "head"
    selected_layers = select_layers_with_site(model, site, layers)
    groups = [[HookPoint(site, layer)] for layer in selected_layers]  # their widths can differ
    _check_not_adapted(model, runs, [point for [point] in groups])
    resid_states, *captured = model.capture_groups(
        runs, [[HookPoint(Site.RESID, layer) for layer in selected_layers], *groups]
    )
    resid = compute_difference(resid_states)
    components, summary, writes, projections = [], [], [], []
    for layer, states in zip(selected_layers, captured, strict=True):
        node = model.layout.get_node(HookPoint(site, layer))
        inputs, matrix = _linearize_write(model, states, node.steps or ())
        count = node.head_count if is_head else matrix.shape[1]
        inputs, matrix = inputs.reshape(len(inputs), count, -1), matrix.reshape(model.width, count, -1)
        direction = _resolve_direction(model, along, resid, layer)
        projection = (inputs[0] * np.tensordot(direction, matrix, 1)).sum(-1)
        indices = np.arange(count) if is_head else find_top_indices(projection, _TOP_COMPONENT_COUNT)
        writes.append(np.einsum("rpi,dpi->rpd", inputs[:, indices], matrix[:, indices]))
        projections.append(projection)
        components += [
            Component(
                layer=layer,
                position=resid.positions[0],
                site=str(site),
                head=index if is_head else None,
                neuron=None if is_head else index,
                along=float(projection[index]),
            )
            for index in indices.tolist()
        ]
        top_sum, share = _sum_top_projections(projection)
        summary.append(
            LayerSummary(layer=layer, total=float(projection.sum()), top_ten=top_sum, top_ten_share=share)
        )
    values, *errors = np.concatenate(writes, axis=1)
    tracked_tokens = [tokens[0] for tokens in captions.tokenize_words(model, resid, track)]
    readouts = compute_readouts(
        model,
        values,
        np.stack(errors) if errors else None,
        top=top,
        tracked_tokens=[tracked_tokens] * len(values),
    )
    records = (
        ComponentRecord(**vars(component), **vars(readout))
        for component, readout in zip(components, readouts, strict=True)
    )
    notes = _build_notes(model, resid, [*track, along])
    if skipped_layers := sorted({*model.resolve_layers(layers)} - {*selected_layers}):
        notes.append(f"Layers {skipped_layers} have no {site}; read them by sub-layer.")
    return result_type(
        title=_build_title(kind, resid),
        records=sorted(records, key=lambda record: -record.along),
        notes=notes,
        provenance=model.provenance,
        summary=summary,
        top_ten_share=_sum_top_projections(np.concatenate(projections))[1],
        f_star=gate.compute_f_star(model.unembedding),
        bar=gate.compute_threshold(model.unembedding),
        states=resid,
        along=stack_padded(projections),
        writes=stack_padded([write[0] for write in writes]),
    )


def _check_not_adapted(model: Model, runs: Sequence[Run], hook_points: Sequence[HookPoint]) -> None:
    adapters = [
        each.adapter for run in runs for each in run.interventions if isinstance(each, LoraIntervention)
    ]
    for hook_point in hook_points:
        projection, *_ = model.layout.get_node(hook_point).steps or ()
        if any(projection.operand in adapter.factors for adapter in adapters):
            raise InputError(
                f"the adapter changes {projection.operand}, so its {hook_point.site} do not sum to the "
                "write; read by sub-layer, or choose other layers"
            )


def _resolve_direction(model: Model, along: Along, resid: States, layer: int) -> Array:
    """A unit vector: by default the residual contrast at the output of `layer`."""
    if along is None:
        return normalize_rows(resid.layer(layer)[0])
    if isinstance(along, str | int):
        [tokens] = captions.tokenize_words(model, resid, [along])
        return normalize_rows(model.token_embeddings(tokens[:1], output=True)[0])
    if isinstance(along, ControlVector):
        along.check_fits(model.architecture, model.n_layers, model.width)
        nearest_layer = min(along.layers, key=lambda candidate: abs(candidate - layer))
        return normalize_rows(along.directions[nearest_layer])
    if len(along) != model.width or not any(along):
        raise InputError(f"along must be {model.width} numbers, not all zero")
    return normalize_rows(np.asarray(along, np.float32))


def _linearize_write(model: Model, inputs: Sequence[States], steps: Sequence[Step]) -> tuple[Array, Array]:
    """(inputs, matrix), where the write's contrast is `matrix @ inputs[0]` and further rows are errors.

    A norm after the matrix is linear once each prompt's inputs are divided by that prompt's own scale.
    """
    row_scales, _ = linearize_steps(
        np.stack([states.values[0, 0] for states in inputs]), steps, model.weights
    )
    matrix = steps[0].read_operand(model.weights)
    for step in steps[1:]:
        matrix = (
            matrix * step.read_operand(model.weights).T if step.op == "mul" else center_rows(matrix.T, step).T
        )
    scales = row_scales[:, 0].tolist()
    contrast = compute_difference([states * scale for states, scale in zip(inputs, scales, strict=True)])
    errors = [] if contrast.errors is None else list(contrast.errors[:, 0, 0])
    return np.stack([contrast.values[0, 0], *errors]), matrix


def _sum_top_projections(projections: Array) -> tuple[float, float | None]:
    """The sum of the top ten, and its share of all positive projections, since negative ones cancel."""
    positive = np.sort(projections[projections > 0])[::-1]
    top_sum = positive[:_TOP_COMPONENT_COUNT].sum()
    return float(top_sum), float(top_sum / positive.sum()) if len(positive) else None


def _build_title(kind: str, resid: States) -> str:
    return captions.build_title(f"By {kind} at {resid.tokens[resid.positions[0]]!r}", resid)


def _build_notes(model: Model, resid: States, tracked: Sequence[Along]) -> list[str]:
    words = [word for word in tracked if isinstance(word, str)]
    return captions.build_alignment_notes(resid) + captions.build_tracking_notes(model, resid, words)
