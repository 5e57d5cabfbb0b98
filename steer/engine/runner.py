"""The only caller of `Context.decode_batch`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np

from steer.architectures.sites import LOGITS, Site
from steer.arrays import Array, limit_blas_threads
from steer.backend.blas import BlasMultiplier
from steer.backend.context import Context, TokenBatch
from steer.backend.loaded_model import LoadedModel
from steer.engine.batching import Read, Row
from steer.engine.blas_hook import BlasHook
from steer.engine.hooks import HookDispatcher
from steer.engine.product_sharing import ProductSharingHook, list_block_matrices
from steer.engine.quantization_noise import QuantizationNoise
from steer.engine.request import BlockInput, Variant
from steer.graph.layout import GraphLayout

_MAX_UNINTERRUPTED_ROWS = 64  # a larger batch takes long enough that Ctrl-C must be able to end it


class ModelRunner:
    def __init__(
        self,
        model: LoadedModel,
        layout: GraphLayout,
        noise: QuantizationNoise | None,
        min_saved_multiplications: int,
    ) -> None:
        self.layout, self._noise, self._width = layout, noise, model.config.width
        self._weights, self._multiplier = model.weights, BlasMultiplier(model)
        self._block_matrices = list_block_matrices(
            model.weights, min_saved_multiplications * model.config.threads
        )
        self._block_outputs = [hook_point for hook_point in layout.nodes if hook_point.site == Site.RESID]

    def execute_batch(
        self, context: Context, rows: Sequence[Row], reads: Sequence[Read]
    ) -> dict[Read, Array]:
        """Run `rows`, and return the rows of each read that has any."""
        batch = TokenBatch(
            tokens=np.array([row.token for row in rows]),
            positions=np.array([row.node.position for row in rows]),
            sequence_ids=[row.node.sequence_ids for row in rows],
            is_output=np.array([row.is_output for row in rows]),
        )
        if context.type.has_callback:
            output = self._decode_with_hooks(context, batch, rows, reads)
        else:
            output = {}
            if (variant := rows[0].variant).key != context.steering_key:
                context.set_steering(_sum_directions(variant, self._width), variant.adapter, variant.key)
            context.decode_batch(batch)
        output_indices = batch.is_output.cumsum() - 1
        for read in reads:
            if read.hook_point == LOGITS and read.row_indices:
                output[read] = context.get_logits(output_indices[read.row_indices])
        return output

    def _decode_with_hooks(
        self, context: Context, batch: TokenBatch, rows: Sequence[Row], reads: Sequence[Read]
    ) -> dict[Read, Array]:
        variants = [row.variant for row in rows]
        dispatcher = HookDispatcher(
            batch,
            variants,
            reads,
            layout=self.layout,
            weights=self._weights,
            checkpoints=self._block_outputs if len(variants) > _MAX_UNINTERRUPTED_ROWS else (),
            noise=self._noise,
            block_input=_gather_block_input(rows),
            sharing=ProductSharingHook(rows, self._block_matrices) if rows[-1].shared_block_count else None,
        )
        uses_blas = all(variant.uses_blas for variant in variants)
        multiplies_matrices = uses_blas or any(variant.noise_seed or variant.adapter for variant in variants)
        with (
            limit_blas_threads() if multiplies_matrices else nullcontext(),
            BlasHook(dispatcher, self._multiplier) if uses_blas else nullcontext(dispatcher) as observer,
        ):
            try:
                context.decode_batch(batch, observer)
            finally:
                dispatcher.restore_graph()
        dispatcher.check_complete()
        return dispatcher.output


def _gather_block_input(rows: Sequence[Row]) -> BlockInput | None:
    if not (block_input := rows[0].block_input):
        return None
    states = [row.block_input.states[row.node.position] for row in rows if row.block_input]
    return block_input._replace(states=np.stack(states))


def _sum_directions(variant: Variant, width: int) -> dict[int, Array]:
    """The control vector that equals the variant's additions."""
    rows: dict[int, Array] = defaultdict(lambda: np.zeros((1, width), np.float32))
    for intervention in variant.interventions:
        layer = intervention.hook_point.layer
        rows[layer] = intervention.operation.transform_rows(rows[layer])
    return {layer: row for layer, [row] in rows.items()}
