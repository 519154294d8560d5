"""A table of text, which the terminal and the page both show."""

from typing import NamedTuple


class Table(NamedTuple):
    title: str
    columns: list[str]
    rows: list[list[str]]
    text_columns: int  # how many, from the left, are not numbers
    left_out: int = 0
