"""A target's rank under steering, with the readout of what the steering changed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from steer import prompts, sink
from steer.analysis.display import LAYER_COLUMN, READOUT_COLUMNS
from steer.analysis.lens import LensRecord, compute_lens_records
from steer.architectures.sites import LOGITS, HookPoint, Site
from steer.arrays import Array, compute_rank, find_top_indices, log_softmax
from steer.engine.request import Run
from steer.graph.layout import Capability
from steer.model import Model
from steer.prompts import Prompt
from steer.report.cells import build_rank_cell
from steer.report.charts import Chart, LineChart, build_series
from steer.report.escaping import escape_token
from steer.report.formatting import format_fields
from steer.report.records import optional_field
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.scoring import ScoreRequest, build_forced_runs, score_tokens
from steer.states import States
from steer.steering.condition import ConditionOutcome
from steer.steering.steering import CLEAN, Steering
from steer.validation import PositiveInt, validate_arguments

_SHORT_TOKEN_COUNT = 5
_SHORT_LAYER_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class TokenStatistics:
    token: str
    id: int
    rank: int
    logit: float
    prob: float


@dataclass(frozen=True, kw_only=True)
class RankRecord(TokenStatistics):
    clean_rank: int
    clean_logit: float
    clean_prob: float


@result_dataclass
class RankResult(Result[RankRecord]):
    kind = "rank"

    least_bias: float
    condition: ConditionOutcome | None = optional_field()
    readout: Sequence[LensRecord]
    top: Sequence[TokenStatistics]
    clean_top: Sequence[TokenStatistics]
    logits: Array = array_field()  # (target token, vocabulary)
    clean_logits: Array = array_field()

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        is_steered = any(record.logit != record.clean_logit for record in self.records)
        columns: list[Column[RankRecord]] = [
            Column("token", lambda record: record.token, escape_token),
            Column("id", lambda record: record.id, str),
            Column(
                "rank",
                lambda record: record.rank,
                build_cell=lambda record: build_rank_cell(record.rank, record.clean_rank),
            ),
            Column("logit", lambda record: record.logit),
            Column("prob", lambda record: record.prob),
            Column("clean rank", lambda record: record.clean_rank, visible=is_steered),
            Column("clean logit", lambda record: record.clean_logit, visible=is_steered),
            Column("clean prob", lambda record: record.clean_prob, visible=is_steered),
        ]
        yield build_table("", self.records, columns)

        pairs = list(zip(self.top, self.clean_top, strict=True))
        top_columns: list[Column[tuple[TokenStatistics, TokenStatistics]]] = [
            Column("token", lambda pair: pair[0].token, escape_token),
            Column("prob", lambda pair: pair[0].prob),
            Column("clean token", lambda pair: pair[1].token, escape_token, visible=is_steered),
            Column("clean prob", lambda pair: pair[1].prob, visible=is_steered),
        ]
        yield build_table("Top tokens", pairs if detailed else pairs[:_SHORT_TOKEN_COUNT], top_columns)

        readout = [record for record in self.readout if record.tracked]
        if not detailed:  # evenly spaced layers that end at the last
            step = max(1, len(readout) // _SHORT_LAYER_COUNT)
            readout = readout[::-step][:_SHORT_LAYER_COUNT][::-1]
        target_column = Column[LensRecord]("target", lambda record: record.tracked[0].rank)
        yield build_table(
            "Steered minus clean, through W_U", readout, [LAYER_COLUMN, target_column, *READOUT_COLUMNS]
        )

    def build_charts(self) -> Iterator[Chart]:
        if series := build_series(
            (escape_token(entry.token), record.layer, entry.rank)
            for record in self.readout
            for entry in record.tracked
        ):
            yield LineChart("The target in steered minus clean", "layer", "rank", series, is_rank_scale=True)

    def build_summary_lines(self) -> list[str]:
        return format_fields(least_bias=self.least_bias)


@validate_arguments
def rank(
    model: Model, prompt: Prompt, target: str, steering: Steering = CLEAN, *, top: PositiveInt = 10
) -> RankResult:
    """Each target token's rank, logit and probability, given the prompt and the tokens before it.

    Args:
        model: The model.
        target: A continuation of `prompt`.
        steering: Compared with the clean run.
        top: The number of most probable tokens to list, and of tokens per pole.

    Returns:
        A row per target token. The extras are `top` and `clean_top` at the first token, the `least_bias`
        still needed, and `readout`, the lens of the steered run minus the clean one. `logits` and
        `clean_logits` are (target token, vocabulary). If `steering` has one, `condition` is its outcome.

    Raises:
        InputError: `target` is empty, or `steering` does not fit the model.
    """
    tokens = model.encode_continuation(prompt, target)
    condition = model.evaluate_condition(steering.when, [prompt])[0] if steering.when else None
    notes, readout = [str(condition)] if condition else [], []
    matches = model.match_corrections(steering.corrections, [prompt])[0] if steering.corrections else []
    notes += map(str, matches)
    if replace(steering, corrections=None).changes_logits:
        notes.append("Bias and bans act on the logits alone, so they leave no trace in the states.")
    runs = [model.build_run(prompt, branch, tokens[:-1]) for branch in (steering, CLEAN)]
    forced = build_forced_runs(model, ScoreRequest(prompt, tokens[:-1], steering))
    hook_points = []
    is_steered = matches or (steering.changes_states and (not condition or condition.holds))
    if is_steered and Capability.UNEMBEDDING not in model.layout.capabilities:
        notes.append("There is no readout, since W_U does not read this model's residual stream directly.")
    elif is_steered:
        has_other_tokens = runs[0].tokens != runs[1].tokens
        first_layer = (
            0 if has_other_tokens else min((each.layer for each in runs[0].interventions), default=0)
        )
        hook_points = [HookPoint(Site.RESID, layer) for layer in range(first_layer, model.n_layers)]

    # Equal runs share their rows, so this is one steered pass and one clean pass.
    captured = model.capture_rows([*runs, *forced.runs], [LOGITS, *hook_points])
    _, clean_logits, *branch_logits = np.split(captured.pop(LOGITS), len(runs) + len(forced.runs))
    logits = forced.process_logits(branch_logits)
    if hook_points:
        difference = _compute_difference(model, runs, captured)
        readout = compute_lens_records(model, difference, top=top, track=tokens[:1])
        if difference.sources[0].padded:
            notes.append(f"Readout: {sink.PADDING_NOTE}")

    records = []
    for step, token in enumerate(tokens):
        [steered] = _compute_token_statistics(model, logits[step], [token])
        [clean] = _compute_token_statistics(model, clean_logits[step], [token])
        records.append(
            RankRecord(**vars(steered), clean_rank=clean.rank, clean_logit=clean.logit, clean_prob=clean.prob)
        )
    excerpt = prompts.format_excerpt(model.tokenizer, prompt)
    return RankResult(
        title=f"Rank of {model.tokenizer.decode(tokens)!r} after {excerpt}",
        records=records,
        notes=notes,
        provenance=model.provenance,
        least_bias=score_tokens(logits, tokens).least_bias,
        condition=condition,
        readout=readout,
        top=_select_top_tokens(model, logits[0], top),
        clean_top=_select_top_tokens(model, clean_logits[0], top),
        logits=logits,
        clean_logits=clean_logits,
    )


def _truncate_to_prompt(run: Run) -> Run:
    position = run.read_positions[0]
    return replace(run, tokens=run.tokens[: position + 1], read_positions=[position])


def _compute_difference(model: Model, runs: Sequence[Run], captured: Mapping[HookPoint, Array]) -> States:
    """Steered minus clean at the prompt's last token, from the rows that `runs` gave with their logits."""
    hook_points, row_indices = list(captured), [0, len(runs[0].read_positions)]
    runs = sink.avoid_sink(model, [_truncate_to_prompt(run) for run in runs])
    if runs[0].padding:
        captured, row_indices = model.capture_rows(runs, hook_points), [0, 1]
    values = np.stack([captured[point][row_indices] for point in hook_points])
    errors = None
    if model.has_noise:  # one sample, since each costs as much as the result itself
        noisy = model.capture_rows([replace(run, noise_seed=1) for run in runs], hook_points)
        errors = (np.stack([noisy[point] for point in hook_points]) - values)[None]
    steered, clean = model.split_states(runs, hook_points, values, errors)
    return steered - clean


def _compute_token_statistics(model: Model, logits: Array, tokens: Iterable[int]) -> list[TokenStatistics]:
    log_probabilities = log_softmax(logits)
    return [
        TokenStatistics(
            token=model.label(token),
            id=token,
            rank=compute_rank(logits, token),
            logit=float(logits[token]),
            prob=float(np.exp(log_probabilities[token])),
        )
        for token in tokens
    ]


def _select_top_tokens(model: Model, logits: Array, count: int) -> list[TokenStatistics]:
    return _compute_token_statistics(model, logits, find_top_indices(logits, count).tolist())
