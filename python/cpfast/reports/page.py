"""One page that needs no other file: findings first, then pictures, then tables."""

import base64
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from cpfast.storage.files import atomic_write

DPI = 100


class Finding(NamedTuple):
    """A conclusion in one short sentence, and the figures that it rests on."""

    claim: str
    evidence: str


class Picture(NamedTuple):
    caption: str
    png: bytes


@dataclass(frozen=True)
class Gallery:
    """Pictures under a heading. A `folded` gallery shows them only when the reader opens it."""

    title: str
    pictures: Sequence[Picture]
    folded: bool = False


@dataclass(frozen=True)
class TextTable:
    """The first `labels` columns hold words. A rule is drawn above each row in `rules`."""

    title: str
    caption: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1
    rules: Collection[int] = ()


@dataclass(frozen=True)
class Page:
    """Every string is shown as text, never read as HTML. `facts` say what the page was made of."""

    title: str
    subject: str
    findings: Sequence[Finding]
    galleries: Sequence[Gallery]
    tables: Sequence[TextTable]
    facts: dict[str, str]
    notes: Sequence[str] = ()

    def save(self, path: Path, *, overwrite: bool) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("cpfast.reports", "."),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
        )
        environment.filters["base64"] = lambda png: base64.b64encode(png).decode()
        html = environment.get_template("page.html.jinja").render(page=self)
        with atomic_write(path, overwrite=overwrite) as partial:
            # A file's name may hold bytes that are not UTF-8.
            partial.write_text(html, encoding="utf-8", errors="backslashreplace")


def to_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=DPI)
    return buffer.getvalue()
