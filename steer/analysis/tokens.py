"""A prompt's tokenisation."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from steer.arrays import Array
from steer.model import Model
from steer.prompts import Prompt
from steer.report.escaping import escape_token
from steer.report.result import Result, array_field, result_dataclass
from steer.report.tables import Column, Table, build_table
from steer.validation import validate_arguments


@dataclass(frozen=True, kw_only=True)
class TokenRecord:
    position: int
    token: str
    id: int


@result_dataclass
class TokensResult(Result[TokenRecord]):
    kind = "tokens"

    ids: Array = array_field()  # (position,)

    def build_tables(self, *, detailed: bool) -> Iterator[Table]:
        columns: list[Column[TokenRecord]] = [
            Column("pos", lambda record: record.position),
            Column("token", lambda record: record.token, escape_token),
            Column("id", lambda record: record.id, str),
        ]
        yield build_table("", self.records, columns)


@validate_arguments
def tokens(model: Model, prompt: Prompt) -> TokensResult:
    """Tokenise `prompt` as `model` does.

    Returns:
        A row per token, with `position`, `token` and `id`. `result["ids"]` is (position,).

    Raises:
        InputError: `prompt` is empty or exceeds the context.
    """
    ids = model.encode(prompt)
    records = [
        TokenRecord(position=position, token=model.label(token), id=token)
        for position, token in enumerate(ids)
    ]
    return TokensResult(
        title=f"{len(ids)} tokens", records=records, provenance=model.provenance, ids=np.array(ids)
    )
