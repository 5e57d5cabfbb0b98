"""A printable table of a study's rows, whose keys vary."""

import operator

from steer.report.formatting import format_percent, format_value
from steer.report.result import Result
from steer.report.tables import Column, build_table

FORMATS = frozendict(share=format_percent, scale="{:g}".format)


class StudyResult(Result[dict]):
    kind = "study"

    def build_tables(self, *, detailed):
        columns = [
            Column(
                key.replace("_", " "),
                operator.methodcaller("get", key),
                FORMATS.get(key, format_value),
                elastic=key == "text",
            )
            for key in self.records[0]
        ]
        yield build_table("", self.records, columns)
