"""The configuration that each job of the speed benchmark receives."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from common import format_model_name, print_row

import steer

DTYPE_LABELS = {"float32": "F32", "bfloat16": "BF16"}


@dataclass(frozen=True)
class SpeedConfig:
    spec: str
    quants: list[str]  # steer's precisions
    dtypes: list[str]  # the peers' precisions
    scratch_directory: Path

    @property
    def model_name(self) -> str:
        return format_model_name(self.spec)

    def load_model(self, quant_index: int = -1) -> steer.Model:
        return steer.load(self.spec, quant=self.quants[quant_index])

    def iterate_models(self) -> Iterator[tuple[str, steer.Model]]:
        """Each quant's label and model. Only one model is open at a time."""
        for quant in self.quants:
            with steer.load(self.spec, quant=quant) as model:
                yield quant.upper(), model

    def print_comparison(
        self, job: str, steer_seconds: dict[str, float], peer_seconds: dict[str, float], check: str
    ) -> None:
        """Print a row for each peer, with the speed-up at each of steer's precisions."""
        steer_cell = ", ".join(f"{label} {seconds:.2f}" for label, seconds in steer_seconds.items())
        for peer, seconds in peer_seconds.items():
            ratios = ", ".join(f"{seconds / duration:.1f}x" for duration in steer_seconds.values())
            print_row(job, self.model_name, steer_cell, f"{peer} {seconds:.2f}", ratios, check)
