"""A loaded model: its shape, its tokenizer and unembedding, and the only access to its engine."""

import functools
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from steer import limits, progress
from steer.architectures.sites import FINAL_NORM, HookPoint, Site
from steer.arrays import Array
from steer.backend import bindings
from steer.backend.unembedding import Unembedding
from steer.backend.weights import Weights
from steer.corrections.matching import CorrectionMatch
from steer.corrections.store import Corrections
from steer.embeddings import Embeddings
from steer.engine.batcher import ContinuousBatcher
from steer.engine.capture import capture_rows
from steer.engine.engine import Engine
from steer.engine.request import Request, Run
from steer.errors import InputError
from steer.graph.layout import Capability
from steer.hook_points import Layers as Layers
from steer.hook_points import list_hook_points, resolve_layers
from steer.prompts import At, Prompt
from steer.runs import RunBuilder
from steer.states import Fingerprint, Source, States
from steer.steering.condition import Condition, ConditionOutcome
from steer.steering.steering import CLEAN, Steering
from steer.store.quantization import get_effective_quant
from steer.validation import validate_arguments
from steer.version import __version__
from steer.words import Word, tokenize_continuation

_MAX_TOKENS_FOR_TWO_SAMPLES = 48  # up to here, a second noise sample adds little time
_EMBED_CHUNK_TOKENS = 2**14


class Model:
    """Made by `steer.load`. It holds no steering: that is an argument to each call.

    Every method raises `InputError` for an argument that it cannot use, and `ClosedError` after `close`.

    Attributes:
        path: The GGUF file.
        n_layers: The number of blocks.
        width: The size of the residual stream.
        n_vocab: The number of tokens.
    """

    def __init__(self, engine: Engine, stored_weights: Weights, context_length: int | None = None) -> None:
        """`stored_weights` describes the user's file, which in precise mode is not the one that runs."""
        self._engine, self._stored_weights = engine, stored_weights
        self.config, self.layout = engine.model.config, engine.layout
        self.tokenizer, self.weights = engine.model.tokenizer, engine.model.weights
        self.path = stored_weights.paths[0]
        self.name = str(stored_weights.metadata.get("general.name") or self.path.stem)
        self.architecture, self.quant = stored_weights.architecture, get_effective_quant(stored_weights)
        self.n_layers, self.width, self.n_vocab = self.config.n_layers, self.config.width, self.config.n_vocab
        self.has_noise = engine.noise is not None
        self.context_length = context_length or self.config.trained_context_length
        if self.context_length > self.config.trained_context_length:
            raise InputError(
                f"context must be from 1 to this model's {self.config.trained_context_length:,} tokens, "
                f"not {context_length}"
            )
        builder = self._run_builder = RunBuilder(engine, self.context_length)
        self.build_run, self.build_runs = builder.build_run, builder.build_runs
        self.apply_corrections, self.prefetch_steering = (
            builder.apply_corrections,
            builder.prefetch_steering,
        )
        self.resolve_layers = functools.partial(resolve_layers, self.n_layers)
        self._list_hook_points = functools.partial(list_hook_points, self.layout, self.n_layers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model's memory. Closing it again does nothing."""
        self._engine.model.close()

    def __repr__(self) -> str:
        return (
            f"<Model {self.name} ({self.quant}): {self.architecture}, {self.n_layers} layers x {self.width}>"
        )

    @property
    def unembedding(self) -> Unembedding:
        return self._engine.unembedding

    @property
    def provenance(self) -> dict[str, Any]:
        """What a result records of its origin."""
        return {
            "model": self.name,
            "file": self.path.name,
            "quant": self.quant,
            "precise": self.weights.is_expanded,
            "backend": self.config.backend,
            **self.tokenizer.template_settings.provenance,
            "steer": __version__,
            "llama-cpp-python": bindings.VERSION,
        }

    @functools.cached_property
    def fingerprint(self) -> Fingerprint:
        """Identifies the weights, since two checkpoints can have one name."""
        vectors, matrices = hashlib.sha256(), hashlib.sha256()
        for _, weight in sorted(self.weights.items()):
            digest = vectors if weight.height == 1 else matrices
            digest.update(weight.gather_rows([weight.height // 2]).data)
        precision = " ".join([self.quant, *self.weights.type_fractions])
        return Fingerprint(vectors.hexdigest()[:16], matrices.hexdigest()[:16], precision)

    def info(self) -> dict[str, Any]:
        """The model's path, name, shape and tensor types, and how it is run."""
        return {
            "path": str(self.path),
            "name": self.name,
            "architecture": self.architecture,
            "quant": self.quant,
            "types": self._stored_weights.type_fractions,
            "parameters": self._stored_weights.n_parameters,
            "bytes": self._stored_weights.n_bytes,
            "layers": self.n_layers,
            "width": self.width,
            "heads": self.config.n_heads,
            "vocabulary": self.n_vocab,
            "context": self.context_length,
            "chat": bool(self.tokenizer.chat_template),
            "threads": self.config.threads,
            "gpu": self.config.is_offloaded,
            "backend": self.config.backend,
        }

    @validate_arguments
    def encode(self, prompt: Prompt) -> list[int]:
        """The token ids of `prompt`. Raises `InputError` if it is empty or longer than the context."""
        return self._run_builder.encode_prompt(prompt)

    def encode_continuation(self, prompt: Prompt, word: Word) -> list[int]:
        """The tokens of `word` as it follows `prompt`."""
        return tokenize_continuation(self.tokenizer, self.encode(prompt), word)

    @validate_arguments
    def label(self, token: int) -> str:
        """The text of the token id `token`. Raises `InputError` if it is outside the vocabulary."""
        return self.tokenizer.get_label(token)

    @validate_arguments
    def token_embeddings(self, tokens: Sequence[int], *, output: bool = False) -> Array:
        """(token, width): the rows for the ids `tokens` of the input embedding, or of W_U if `output`."""
        token_ids = [self.tokenizer.validate_token(token) for token in tokens]
        if output:
            return self.unembedding.gather_rows(token_ids)
        self.layout.require_capability(Capability.TOKEN_EMBEDDING)
        return self.weights["token_embd.weight"].gather_rows(token_ids)

    @validate_arguments
    def capture(
        self,
        texts: Sequence[Prompt],
        *,
        at: At = -1,
        layers: Layers = None,
        site: str = "resid",
        steering: Steering = CLEAN,
        noise: bool = True,
    ) -> list[States]:
        """The hidden states of each prompt.

        Args:
            texts: The prompts.
            at: A position, a word, several positions, or `ALL`.
            layers: One or more blocks. By default, all.
            site: resid, embed, attn_out, mlp_out, heads, neurons or pattern.
            steering: What to apply while the prompts run.
            noise: On a quantised model, whether to sample the rounding error too, which takes further runs.

        Returns:
            `States` for each prompt, whose values are (layer, position, width).

        Raises:
            LimitError: The states would not fit in memory.
            UnsupportedError: The architecture does not expose `site`.
        """
        runs = self.build_runs(texts, at, steering)
        _log_sink_reads(runs)
        return self.capture_states(runs, [site], layers, noise=noise)[site]

    @validate_arguments
    def embed(
        self,
        texts: Sequence[Prompt],
        *,
        at: int | str = -1,
        layers: Layers = None,
        site: str = "resid",
        steering: Steering = CLEAN,
    ) -> Embeddings:
        """Each text's hidden states at one position, and its pooled embedding.

        Args:
            texts: The prompts.
            at: A position or a word.
            layers: One or more blocks. By default, all.
            site: As in `capture`, except for pattern.
            steering: What to apply while the prompts run.

        Returns:
            `Embeddings`, with `hidden` (text, layer, width) and `embedding` (text, width).

        Raises:
            LimitError: The result would not fit in memory.
        """
        runs, hook_points = self.build_runs(texts, at, steering), self._list_hook_points(site, layers)
        if site == Site.PATTERN:
            raise InputError("the site pattern has no fixed width, so it cannot be embedded; use capture")
        _log_sink_reads(runs)
        limits.check_available_memory(2 * 4 * len(runs) * len(hook_points) * self.width, "these embeddings")
        hidden, pooled = [], []
        chunk_size = max(1, _EMBED_CHUNK_TOKENS // max(len(run.tokens) for run in runs))
        with progress.track_task("embedding", len(runs)) as advance:
            for chunk in itertools.batched(runs, chunk_size, strict=False):
                captured = capture_rows(self._engine, chunk, hook_points, at_all_positions=[FINAL_NORM])
                hidden.append(np.stack([captured[hook_point] for hook_point in hook_points], axis=1))
                ends = np.cumsum([len(run.tokens) for run in chunk])
                pooled += [states.mean(0) for states in np.split(captured[FINAL_NORM], ends[:-1])]
                advance(len(chunk))
        layer_indices = np.array([hook_point.layer for hook_point in hook_points])
        positions = np.array([run.read_positions[0] for run in runs])
        return Embeddings(np.concatenate(hidden), np.stack(pooled), layer_indices, positions)

    @validate_arguments
    def evaluate_condition(self, condition: Condition, texts: Sequence[Prompt]) -> list[ConditionOutcome]:
        """Test a condition on unsteered prompts, in shared batches. Runs that follow reuse the outcomes.

        Args:
            condition: A `Condition`, or a vector that has a learnt threshold.
            texts: The prompts.

        Returns:
            For each prompt, its `projection`, the `threshold`, and whether the condition `holds`.
        """
        return self._run_builder.evaluate_condition(condition, texts)

    @validate_arguments
    def match_corrections(
        self, corrections: Corrections, texts: Sequence[Prompt]
    ) -> list[list[CorrectionMatch]]:
        """Find the corrections that each prompt asks for, in shared batches.

        Args:
            corrections: The store.
            texts: The prompts. Of a chat, only the last message is read.

        Returns:
            For each prompt, a `CorrectionMatch` for each fact that it asks for, in the order of the text.
        """
        return self._run_builder.match_corrections(corrections, texts)

    def capture_rows(
        self,
        runs: Sequence[Run],
        hook_points: Sequence[HookPoint],
        *,
        exact: bool = True,
        private: bool = True,
    ) -> dict[HookPoint, Array]:
        """For each hook point, the runs' read rows, concatenated. The options are the engine's."""
        return capture_rows(self._engine, runs, hook_points, exact=exact, private=private)

    def capture_states(
        self, runs: Sequence[Run], sites: Sequence[str], layers: Layers = None, *, noise: bool = True
    ) -> dict[str, list[States]]:
        """`capture` for prepared runs, at several sites in one pass."""
        groups = [self._list_hook_points(site, layers) for site in sites]
        return dict(zip(sites, self.capture_groups(runs, groups, noise=noise), strict=True))

    def capture_groups(
        self, runs: Sequence[Run], groups: Sequence[Sequence[HookPoint]], *, noise: bool = True
    ) -> list[list[States]]:
        """For each group of hook points, which share a site and a shape, each run's `States`."""
        sample_count = _count_noise_samples(runs) if noise and self.has_noise else 0
        seeded_runs = [replace(run, noise_seed=seed) for seed in range(sample_count + 1) for run in runs]
        captured = self.capture_rows(seeded_runs, [*points for points in groups])
        states = []
        for points in groups:
            values, *noisy = np.split(
                np.stack([captured.pop(point) for point in points]), sample_count + 1, axis=1
            )
            states.append(
                self.split_states(runs, points, values, np.stack(noisy) - values if noisy else None)
            )
        return states

    def split_states(
        self, runs: Sequence[Run], points: Sequence[HookPoint], values: Array, errors: Array | None
    ) -> list[States]:
        """Each run's `States`, from (layer, row, width) `values` and (sample, layer, row, width) `errors`."""
        offsets = itertools.accumulate((len(run.read_positions) for run in runs), initial=0)
        return [
            States(
                values[:, start:stop],
                tuple(point.layer for point in points),
                str(points[0].site),
                (self._describe_source(run),),
                self.name,
                None if errors is None else errors[:, :, start:stop],
                self.fingerprint,
                self.n_layers,
            )
            for run, (start, stop) in zip(runs, itertools.pairwise(offsets), strict=True)
        ]

    def _describe_source(self, run: Run) -> Source:
        labels = tuple(map(self.tokenizer.get_label, run.tokens[run.padding :]))
        positions = tuple(position - run.padding for position in run.read_positions)
        return Source(labels, positions, padded=run.padding > 0)

    def run_requests(self, requests: Sequence[Request], *, private: bool, raise_errors: bool = True) -> None:
        self._engine.run_requests(requests, private=private, raise_errors=raise_errors)

    def stream_tokens(self, request: Request) -> Iterator[int]:
        return self._engine.stream_tokens(request)

    def create_batcher(self, max_cell_count: int) -> ContinuousBatcher:
        return self._engine.create_batcher(max_cell_count)


def _count_noise_samples(runs: Sequence[Run]) -> int:
    return 2 if sum(len(run.tokens) for run in runs) <= _MAX_TOKENS_FOR_TWO_SAMPLES else 1


def _log_sink_reads(runs: Sequence[Run]) -> None:
    if count := sum(max(run.read_positions) == 0 for run in runs):
        progress.logger.warning(
            f"{count} of {len(runs)} prompts are read at position 0, the attention sink, whose state says "
            "little about the token. To compare such states, put a newline before each prompt."
        )
