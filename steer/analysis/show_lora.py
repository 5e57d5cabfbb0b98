"""Describes a LoRA adapter."""

import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from steer.files import PathLike
from steer.lora.adapter import LoraAdapter
from steer.report.formatting import format_fields
from steer.report.records import optional_field
from steer.report.result import Result, result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.validation import validate_arguments


@dataclass(frozen=True, kw_only=True)
class LoraRecord:
    weight: str
    rank: int
    norm: float  # the Frobenius norm of the change


@result_dataclass
class LoraResult(Result[LoraRecord]):
    kind = "lora"

    architecture: str
    about: Mapping[str, Any]
    path: str | None = optional_field()
    llama_cpp_flags: str | None = optional_field()

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[LoraRecord]] = [
            Column("weight", lambda record: record.weight),
            Column("rank", lambda record: record.rank),
            Column("norm", lambda record: record.norm),
        ]
        yield build_table("", self.records, columns)

    def build_summary_lines(self) -> list[str]:
        about = {key: self.about.get(key) for key in ("instruction", "prompts", "gain")}
        return format_fields(**about, llama_cpp_flags=self.llama_cpp_flags)


@validate_arguments
def show_lora(adapter: LoraAdapter, *, path: PathLike | None = None) -> LoraResult:
    """Describe an adapter.

    Args:
        adapter: The adapter.
        path: Its file, for which the llama.cpp flags are given.

    Returns:
        A row for each weight that it changes. The extra `about` says how it was made.
    """
    records = [
        # From the two Gram matrices, since `b @ a` is as large as the weight.
        LoraRecord(weight=name, rank=b.shape[-1], norm=float(np.sqrt(abs((a @ a.mT * (b.mT @ b)).sum()))))
        for name, (a, b) in adapter.factors.items()
    ]
    return LoraResult(
        title=f"LoRA adapter {path or ''}".strip(),
        records=records,
        architecture=adapter.architecture,
        about=adapter.about,
        path=os.fspath(path) if path else None,
        llama_cpp_flags=shlex.join(["--lora", os.fspath(path)]) if path else None,
    )
