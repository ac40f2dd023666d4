"""Labels and cell values from text files, as spreadsheets, pandas, R and NumPy save them."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cpfast.samples.strata import Label

# As pandas, R and databases write a missing value, and as spreadsheets write an error.
_MISSING = re.compile(r"|n/?a|<na>|na[nt]|null|#n/a|#[a-z/0]+[!?]", re.IGNORECASE)
_EXPONENT = re.compile(r"-?\d(\.\d+)?e[-+]?\d{1,3}", re.IGNORECASE)


class Row(NamedTuple):
    number: int
    line: str
    cells: list[str]


def read_labels(path: Path, count: int) -> list[Label]:
    """One for each of `count` samples. A header and a column of row numbers are passed over."""
    rows = _read_rows(path, "\t;,")
    # A line that merely holds a comma is one label.
    texts = [row.line if len(row.cells) > 1 else "".join(row.cells) for row in rows]
    if numbered := len(rows) == count + 1 and _are_numbered(rows[1:]):
        texts = ["".join(row.cells[1:]) for row in rows]
    labels = [*map(_as_written, texts)]
    if header := numbered or (len(rows) > 1 and _has_header(labels, count)):
        rows, texts, labels = rows[1:], texts[1:], labels[1:]
    for row, text in zip(rows, texts, strict=True):
        if _MISSING.fullmatch(text) and not (text and f'"{text}"' in row.line):
            raise ValueError(
                f"line {row.number} of {path} has the missing label {text!r}. Give that sample a "
                "label, or if this is one, put it in double quotes."
            )
    if len(labels) != count:
        raise ValueError(
            f"{path} has {len(labels)} labels, and there are {count} samples. It needs a line for "
            "each sample in the forecasts' file, whatever --samples says, and no title or header."
        )
    like_a_table = header or len({*labels}) == count > 2
    if like_a_table and not numbered and all(len(row.cells) > 1 for row in rows):
        raise ValueError(
            f"{path} has several columns, as in {rows[0].line!r}. Keep only the labels' column, "
            "or if each line is one label, put it in double quotes."
        )
    return labels


def read_numbers(path: Path) -> NDArray[np.float64]:
    """A table of numbers, or of true and false. A single row or column gives a vector."""
    rows = [row for row in _read_rows(path, "\t;, ") if row.cells]
    if {len(row.cells) for row in rows} == {1} and _as_number(rows[0].cells[0]) is None:
        del rows[0]  # A header. Those of several columns could be in another order than the cells.
    if not rows:
        raise ValueError(f"{path} holds no numbers.")
    for row in rows:
        if odd := [cell for cell in row.cells if _as_number(cell) is None]:
            raise ValueError(
                f"line {row.number} of {path} has {odd[0]!r}, which is no number. Save a value for "
                "every cell, with no header and no names of rows."
            )
        if len(row.cells) != len(rows[0].cells):
            raise ValueError(
                f"line {row.number} of {path} has {len(row.cells)} values, but line "
                f"{rows[0].number} has {len(rows[0].cells)}. Give a value for every cell."
            )
    return np.array([[*map(_as_number, row.cells)] for row in rows], float).squeeze()


def _read_rows(path: Path, delimiters: str) -> list[Row]:
    """Split at the first of the `delimiters` that occurs. Empty cells and rows at the ends go."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as that, or as .npy.") from error
    delimiter, rows = next((mark for mark in delimiters if mark in text), ","), []
    for number, line in enumerate(text.splitlines(), 1):
        line = re.sub(r"[\s,;]+$", "", line).lstrip(" ")
        try:
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        except csv.Error as error:
            raise ValueError(f"line {number} of {path} cannot be read: {error}.") from error
        rows.append(Row(number, line.strip(), [cell.strip() for cell in cells]))
    filled = [row.number for row in rows if row.cells]
    return rows[filled[0] - 1 : filled[-1]] if filled else []


def _are_numbered(rows: list[Row]) -> bool:
    """Whether the first of two columns counts them, from 0 as in pandas or from 1 as in R."""
    firsts = [row.cells[0] for row in rows if 0 < len(row.cells) <= 2]
    counted = any(firsts == [*map(str, range(start, start + len(rows)))] for start in (0, 1))
    return counted and any(len(row.cells) == 2 for row in rows)


def _has_header(labels: list[Label], count: int) -> bool:
    """A line too many is a header only if it cannot be a label, lest the others be shifted."""
    first, *others = labels
    if len(others) == count:
        return isinstance(first, str) and first not in others
    # Text above many numbers is a header even so, and then a label is lacking.
    return isinstance(first, str) and len(others) > 9 and str not in {*map(type, others)}


def _as_written(text: str) -> Label:
    """A number where Python writes it so, so that a band from either place works in the other.

    Texts such as 01492 and 1.10 stay text, since they may differ from 1492 and 1.1.
    """
    if re.fullmatch(r"0|-?[1-9]\d{0,17}", text, re.ASCII):
        return int(text)
    number = _as_number(text)
    if number is not None and (repr(number) == text or _EXPONENT.fullmatch(text)):
        return number
    return {"True": True, "False": False}.get(text, text)


def _as_number(text: str) -> float | None:
    try:
        return float({"true": "1", "false": "0"}.get(text.lower(), text).replace(",", "."))
    except ValueError:
        return None
