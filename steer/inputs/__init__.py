"""Readers for users' files. Every cell stays text, exactly as it was written."""

from steer.inputs.datasets import read_axes, read_labelled, read_pairs, read_texts, split_words
from steer.inputs.lines import read_prompt_files
from steer.inputs.tables import read_table
from steer.inputs.text import read_text

__all__ = [
    "read_axes",
    "read_labelled",
    "read_pairs",
    "read_prompt_files",
    "read_table",
    "read_text",
    "read_texts",
    "split_words",
]
