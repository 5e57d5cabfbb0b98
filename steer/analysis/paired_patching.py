"""Activation patching over many pairs: each cell's mean logit difference, with an interval over the pairs."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from steer import progress, prompts
from steer.analysis.metric import LogitDifference
from steer.analysis.patch import PatchRecord, PatchResult
from steer.analysis.patch_grid import PatchGrid, PatchMeasurement, PatchSites, check_token_count
from steer.arrays import Array
from steer.errors import InputError
from steer.examples import strip_prompts
from steer.files import PathLike
from steer.inputs import read_table
from steer.model import Layers, Model
from steer.prompts import ALL, At, Prompt
from steer.report.result import array_field, result_dataclass
from steer.statistics import RunningMean
from steer.validation import accept_record, validate_arguments

_MIXED_LABEL = "*"
_ALIGNMENT_NOTE = "The pairs differ in length, so they are aligned at their last token, which is position -1."


class PatchPair(NamedTuple):
    """A prompt, the source whose states are patched into it, and the answers that the metric compares."""

    prompt: Prompt
    source: Prompt
    correct: str
    wrong: str


type _PairArgument = Annotated[Any, accept_record(prompt=Prompt, source=Prompt, correct=str, wrong=str)]


@result_dataclass
class PairedPatchResult(PatchResult):
    pairs: int
    pair_values: Array = array_field()  # `values`, with a leading axis of pairs


@validate_arguments
def read_patch_pairs(path: PathLike) -> list[PatchPair]:
    """Read the columns `prompt`, `source`, `correct` and `wrong`.

    Args:
        path: A CSV, TSV, JSON or JSON Lines file, or `-` for standard input.

    Returns:
        A named tuple for each row.

    Raises:
        InputError: The file is unreadable, empty or ambiguous, or a row lacks a value.
        LimitError: The input has too many bytes or rows.
    """
    return [PatchPair(**row) for row in read_table(path, PatchPair._fields)]


@validate_arguments
def patch_pairs(
    model: Model, pairs: Sequence[_PairArgument], *, site: str = "resid", at: At = ALL, layers: Layers = None
) -> PairedPatchResult:
    """Patch each pair's source into its prompt, and average the logit difference of its two answers.

    Args:
        model: The model.
        pairs: (prompt, source, correct, wrong) tuples or mappings. A prompt and its source have one length.
        site: resid, attn_out, mlp_out, or heads to patch each head separately.
        at: Token indices or a word, resolved in each prompt. Default: every position. If a slice selects
            more positions in some prompts than in others, they are aligned at its end.
        layers: Default: all.

    Returns:
        A row per cell: the mean `value`, the mean `effect` against the unpatched prompt, and the 95% t
        intervals `interval` and `effect_interval`, which need two pairs. `result["values"]` is as in `patch`,
        and `result["pair_values"]` has a leading axis of pairs.

    Raises:
        InputError: `pairs` is empty, or a pair's prompts differ in length or its answers are the same.
        LimitError: The grids would run too many tokens.
    """
    if not pairs:
        raise InputError("pairs is empty: give one or more pairs")
    sites = PatchSites(model, site, layers)
    grids, all_positions = [], []
    texts = iter(strip_prompts([*pair[:2] for pair in pairs]))
    for number, (_, _, correct, wrong) in enumerate(pairs, 1):
        prompt, source = next(texts), next(texts)
        try:
            grids.append(grid := PatchGrid(model, prompt, source, LogitDifference(correct, wrong), sites))
            all_positions.append(
                list(dict.fromkeys(prompts.resolve_positions(model.tokenizer, grid.tokens, at)))
            )
        except InputError as error:
            raise type(error)(f"pair {number}: {error}") from None
    position_count = min(map(len, all_positions))
    all_positions = [positions[-position_count:] for positions in all_positions]
    check_token_count(sum(map(PatchGrid.count_tokens, grids, all_positions, strict=True)))

    measurements = []
    with progress.track_task("patching pairs", len(grids)) as advance:
        for grid, positions in zip(grids, all_positions, strict=True):
            measurements.append(grid.measure_cells(grid.build_interventions(positions)))
            advance(1)

    columns = [_describe_column(model, grids, positions) for positions in zip(*all_positions, strict=True)]
    pair_values = np.stack([sites.arrange_values(measurement) for measurement in measurements])
    return PairedPatchResult(
        title=f"Patching {site}, averaged over {len(grids)} {'pairs' if grids[1:] else 'pair'}",
        records=_build_records(sites, columns, measurements),
        notes=[_ALIGNMENT_NOTE] if any(position < 0 for position, _ in columns) else [],
        provenance=model.provenance,
        metric="mean logit difference, correct minus wrong",
        unpatched=float(np.mean([measurement.unpatched for measurement in measurements])),
        source=float(np.mean([measurement.source for measurement in measurements])),
        values=pair_values.mean(0),
        pairs=len(grids),
        pair_values=pair_values,
    )


def _describe_column(model: Model, grids: Sequence[PatchGrid], positions: Sequence[int]) -> tuple[int, str]:
    """A position and a label for `positions`, one in each pair. Without a common index, the first's."""
    tokens = {grid.tokens[position] for grid, position in zip(grids, positions, strict=True)}
    offsets = {position - len(grid.tokens) for grid, position in zip(grids, positions, strict=True)}
    is_aligned_at_end = len(set(positions)) > 1 and len(offsets) == 1
    label = model.label(tokens.pop()) if len(tokens) == 1 else _MIXED_LABEL
    return offsets.pop() if is_aligned_at_end else positions[0], label


def _build_records(
    sites: PatchSites, columns: Sequence[tuple[int, str]], measurements: Sequence[PatchMeasurement]
) -> list[PatchRecord]:
    values = np.array([measurement.values for measurement in measurements])  # (pair, cell)
    effects = values - [[measurement.unpatched] for measurement in measurements]
    cells = sites.list_cells(range(len(columns)))
    return [
        PatchRecord(
            layer=layer,
            position=columns[column][0],
            at=columns[column][1],
            head=head,
            value=float(cell_values.mean()),
            interval=_compute_mean_interval(cell_values),
            effect=float(cell_effects.mean()),
            effect_interval=_compute_mean_interval(cell_effects),
        )
        for (layer, column, head), cell_values, cell_effects in zip(cells, values.T, effects.T, strict=True)
    ]


def _compute_mean_interval(samples: Array) -> tuple[float, float] | None:
    """The 95% Student's t interval of the mean, or None for one sample."""
    return RunningMean(samples).compute_interval(-np.inf, np.inf) if len(samples) > 1 else None
