"""Tables in Markdown and LaTeX. All text is escaped, so a name from the user never becomes markup."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

TableFormat = Literal["text", "markdown", "latex"]

# Markdown dialects agree on character references, but not on which characters a backslash escapes.
_MARKDOWN_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "\\`*_[]|"}
    | {"&": "&amp;", "<": "&lt;", ">": "&gt;", "$": "&#36;", "~": "&#126;"}
)
_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # After \\ or \midrule, these would start an argument.
    "[": "{[}",
    "*": "{*}",
    "ℓ": r"$\ell$",
    "₂": "$_2$",
    "−": "$-$",
    "≤": r"$\le$",
    "≥": r"$\ge$",
}
_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"


class Cell(NamedTuple):
    """`text`, which is in bold if `is_best`, then `detail`."""

    text: str
    detail: str = ""
    is_best: bool = False


class Table(NamedTuple):
    """The first column is aligned left and the others right. `notes` are paragraphs that start with a letter."""

    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    notes: Sequence[str]


def format_markdown_table(table: Table) -> str:
    header, *rows = _format_cells(table, escape_markdown, "**{}**".format)
    alignments = ["---", *["---:"] * (len(header) - 1)]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, alignments, *rows)]
    return "\n\n".join(["\n".join(lines), *map(escape_markdown, table.notes)])


def format_latex_table(table: Table) -> str:
    """Return a `tabular` environment for the booktabs package, followed by the notes as comments."""
    header, *rows = (
        " & ".join(cells) + r" \\" for cells in _format_cells(table, escape_latex, r"\textbf{{{}}}".format)
    )
    begin = rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}"
    comments = [f"% {_replace_control_characters(note)}" for note in table.notes]
    return "\n".join([begin, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}", *comments])


def escape_markdown(text: str) -> str:
    return _replace_control_characters(text).translate(_MARKDOWN_ESCAPES)


def escape_latex(text: str) -> str:
    """Escape `text` for text mode. Greek letters become math symbols, because pdfLaTeX has no text form of them."""
    escaped = "".join(map(_escape_latex_character, _replace_control_characters(text)))
    return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would form a dash.


def _escape_latex_character(character: str) -> str:
    if character not in _GREEK_LETTERS:
        return _LATEX_ESCAPES.get(character, character)
    name = unicodedata.name(character).split()[-1].replace("LAMDA", "LAMBDA")
    return f"$\\{name.lower() if character.islower() else name.capitalize()}$"


def _replace_control_characters(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


def _format_cells(table: Table, escape: Callable[[str], str], format_bold: Callable[[str], str]) -> list[list[str]]:
    def format_cell(cell: Cell) -> str:
        text = format_bold(escape(cell.text)) if cell.is_best else escape(cell.text)
        return f"{text} {escape(cell.detail)}".rstrip()

    return [list(map(escape, table.header)), *(list(map(format_cell, row)) for row in table.rows)]
