"""Infers a model's GraphLayout, and keeps the parts that hold on real values. Run it in a child process."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from steer.architectures.sites import FINAL_NORM, LOGITS, HookPoint, Site
from steer.arrays import Array, compute_norm, divide_or_zero
from steer.backend.loaded_model import LoadedModel
from steer.engine.capture import capture_rows
from steer.engine.engine import Engine
from steer.engine.product_sharing import can_share_products
from steer.engine.request import BlockInput, Capture, CaptureBuffer, Request, Run, StepOutput
from steer.engine.tracing import record_traces
from steer.errors import ModelError
from steer.graph.inference import infer_layout
from steer.graph.layout import Capability, GraphLayout
from steer.graph.steps import apply_steps
from steer.interventions import Add, Intervention

SELF_CHECK_VERSION = "2"  # part of the cache key: increment it when a check or the inference changes

_PROMPT_LENGTH = 6
_WRITE_SITES = frozendict({Site.HEADS: Site.ATTN_OUT, Site.NEURONS: Site.MLP_OUT})
# A relative error. Quantised weights round their inputs, which real models amplify to a few percent in the
# logits, and to more where experts are chosen. A wrong node or a wrong state gives about 1.
_TOLERANCE = 0.25
_QUANTIZED_BATCH_TOLERANCE = 0.4  # on random tokens, rounding alone gives SmolLM2-135M at Q8_0 about 0.2
# Its decay inputs are indexed by sequence id, and overflow their buffers. The errors are too small to detect.
_UNSHAREABLE_ARCHITECTURES = ("minimax-01",)


class ForcedSampler:
    """Feeds `tokens`, and records the logits before each."""

    hook_points = (LOGITS,)

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = iter(tokens)
        self.logits: list[Array] = []

    def sample_token(self, outputs: Sequence[StepOutput]) -> int:
        self.logits.append(outputs[0][LOGITS])
        return next(self._tokens)


def run_self_check(model: LoadedModel, *, share_batches: bool) -> GraphLayout:
    """Raises `ModelError` if a sequence's values depend on its batch. Try again without `share_batches`."""
    config = model.config
    layout = infer_layout(model.weights.architecture, record_traces(model), config.n_layers, config.width)
    share_batches &= layout.architecture not in _UNSHAREABLE_ARCHITECTURES
    if share_batches:
        layout = replace(layout, capabilities=layout.capabilities | {Capability.SHARED_BATCHES})
    checker = _Checker(Engine(model, layout, min_reused_tokens=1, min_saved_multiplications=0))
    # Unshared, a failure refuses the model, so it takes an error that no rounding could explain.
    shared_tolerance = _QUANTIZED_BATCH_TOLERANCE if config.is_quantized else _TOLERANCE
    if checker.measure_batch_error() > (shared_tolerance if share_batches else 2.5 * _TOLERANCE):
        raise ModelError(f"llama.cpp's results on this {layout.architecture} model depend on the batch")
    failed_sites, failed_capabilities = checker.find_failed_sites(), checker.find_failed_lenses()
    if Capability.BLOCK_SKIPPING in layout.capabilities and not checker.can_skip_blocks():
        failed_capabilities.add(Capability.BLOCK_SKIPPING)
    if not (can_share_products(config, layout) and checker.are_shared_products_equal()):
        failed_capabilities.add(Capability.SHARED_PRODUCTS)
    return replace(
        layout,
        nodes={point: node for point, node in layout.nodes.items() if point.site not in failed_sites},
        capabilities=layout.capabilities - failed_capabilities,
    )


def _measure_error(actual: Array, expected: Array) -> float:
    """Relative to each row's own centred norm, since position 0 and a common offset can dwarf the rest."""
    scales = compute_norm(expected - expected.mean(-1, keepdims=True))
    return float(divide_or_zero(compute_norm(actual - expected), scales).mean())


def _is_close(actual: Array, expected: Array) -> bool:
    return actual.shape == expected.shape and _measure_error(actual, expected) <= _TOLERANCE


class _Checker:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._layout, model = engine, engine.layout, engine.model
        candidates = np.random.default_rng(0).integers(model.config.n_vocab, size=64).tolist()
        self._tokens = [token for token in candidates if not model.tokenizer.is_end_token(token)]
        self._prompt = self._tokens[:_PROMPT_LENGTH]
        self._rows = capture_rows(
            engine, [Run(self._prompt, range(_PROMPT_LENGTH))], [*self._layout.nodes, LOGITS]
        )

    def measure_batch_error(self) -> float:
        """How far the prompt's logits move beside others, after a shared prefix, and when generated."""
        prompt, others = self._prompt, self._tokens[_PROMPT_LENGTH:]
        hook_points = [point for point in self._rows if point.site != Site.PATTERN]
        texts = [prompt[:3] + others[:3], others[3:9], prompt, prompt[:4] + others[9:10]]
        batched = capture_rows(self._engine, [Run(text, [len(text) - 1]) for text in texts], hook_points)

        self._generate_logits([prompt[:2], others[:2]], [prompt[2:4], others[2:4]])  # this caches prompt[:3]
        _, generated = self._generate_logits(
            [prompt[:3] + others[:1], prompt[:4]], [others[1:4], [*prompt[4:], others[0]]]
        )
        expected = self._rows[LOGITS]
        return max(
            _measure_error(batched[LOGITS][2:3], expected[-1:]), _measure_error(generated, expected[3:])
        )

    def _generate_logits(self, prompts: list[list[int]], continuations: list[list[int]]) -> list[Array]:
        samplers = list(map(ForcedSampler, continuations))
        requests = [
            Request([Run(prompt)], sampler=sampler, max_tokens=len(continuation))
            for prompt, continuation, sampler in zip(prompts, continuations, samplers, strict=True)
        ]
        self._engine.run_requests(requests, exact=True, private=False)
        return [np.stack(sampler.logits) for sampler in samplers]

    def find_failed_sites(self) -> set[Site]:
        if Capability.ADDITIVE_BLOCKS in self._layout.capabilities and not self._do_writes_sum():
            return {*_WRITE_SITES, *_WRITE_SITES.values(), Site.PATTERN}
        failed_sites = {site for site in _WRITE_SITES if not self._do_steps_give_writes(site)}
        return failed_sites if self._are_patterns_causal() else failed_sites | {Site.PATTERN}

    def _do_writes_sum(self) -> bool:
        previous = self._rows[HookPoint(Site.EMBED)]
        for layer in range(self._engine.model.config.n_layers):
            writes = (self._rows.get(HookPoint(site, layer), 0) for site in _WRITE_SITES.values())
            total, previous = previous + sum(writes), self._rows[HookPoint(Site.RESID, layer)]
            if not _is_close(total, previous):
                return False
        return True

    def _do_steps_give_writes(self, site: Site) -> bool:
        """Tries one layer for each sequence of ops, since each check reads a whole matrix."""
        samples = {
            tuple(step.op for step in node.steps): (point, node.steps)
            for point, node in self._layout.nodes.items()
            if point.site == site and node.steps
        }
        return all(
            _is_close(
                apply_steps(self._rows[point][1:], steps, self._engine.model.weights),
                self._rows[point._replace(site=_WRITE_SITES[site])][1:],
            )
            for point, steps in samples.values()
        )

    def _are_patterns_causal(self) -> bool:
        """Whether the columns are positions: all of a row's weight is at or before its own."""
        patterns = (rows.swapaxes(0, 1) for point, rows in self._rows.items() if point.site == Site.PATTERN)
        return all(not np.triu(pattern, 1).any() and pattern[:, 0, 0].any() for pattern in patterns)

    def can_skip_blocks(self) -> bool:
        """Whether the prompt's logits are the same from the middle block on, and from the last."""
        layer_count, positions = self._engine.model.config.n_layers, range(_PROMPT_LENGTH)
        inputs = [self._layout.nodes.get(HookPoint(Site.RESID, layer)) for layer in range(layer_count - 1)]
        if not all(node and not node.is_pruned and node.stream_count == 1 for node in inputs):
            return False
        for first_layer in {layer_count // 2, layer_count - 1}:
            block_input = BlockInput(first_layer, self._rows[HookPoint(Site.RESID, first_layer - 1)])
            capture = Capture(CaptureBuffer([LOGITS], _PROMPT_LENGTH, _PROMPT_LENGTH), positions, 0)
            request = Request([Run(self._prompt)], [capture], block_input=block_input)
            self._engine.run_requests([request], exact=True, raise_errors=False)
            if request.error or not _is_close(capture.buffer.arrays[LOGITS], self._rows[LOGITS]):
                return False
        return True

    def are_shared_products_equal(self) -> bool:
        """Whether a copy of the prompt that differs only after the last block gets the prompt's logits."""
        config, run = self._engine.model.config, Run(self._prompt, range(_PROMPT_LENGTH))
        no_change = Intervention(HookPoint(Site.RESID, config.n_layers - 1), Add(np.zeros(config.width)))
        if no_change.hook_point not in self._layout.nodes:
            return False
        runs = [run, replace(run, interventions=(no_change,))]
        logits = capture_rows(self._engine, runs, [LOGITS], private=False)  # a private call may skip blocks
        return all(_is_close(each, self._rows[LOGITS]) for each in np.split(logits[LOGITS], 2))

    def find_failed_lenses(self) -> set[Capability]:
        lenses = {Capability.UNEMBEDDING, Capability.LOGIT_LENS}
        final_norm = self._layout.nodes.get(FINAL_NORM)
        if Capability.UNEMBEDDING not in self._layout.capabilities or not (final_norm and final_norm.steps):
            return lenses
        unembedding, normalized = self._engine.unembedding, self._rows[FINAL_NORM]
        if unembedding.width != self._engine.model.config.width:
            return lenses
        logits = unembedding.apply_bias_and_softcap(unembedding.project_rows(normalized))
        if not _is_close(logits, self._rows[LOGITS]):
            return lenses
        hidden = self._rows[HookPoint(Site.RESID, self._engine.model.config.n_layers - 1)]
        has_final_norm = self._layout.final_norm_steps and _is_close(
            unembedding.apply_final_norm(hidden), normalized
        )
        return set() if has_final_norm else {Capability.LOGIT_LENS}
