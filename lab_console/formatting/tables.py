"""Plain tables whose cells are never cut or folded, so that they can be piped and searched."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len


def align_columns(rows: Sequence[Sequence[str]], alignments: str) -> list[list[str]]:
    """Pad the cells of each column to one width. `alignments` has a < or a > for each column."""
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return [
        [
            f"{text:{alignment}{width + len(text) - cell_len(text)}}"
            for text, alignment, width in zip(row, alignments, widths, strict=True)
        ]
        for row in rows
    ]


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]], alignments: str) -> list[str]:
    """The lines of a table. `alignments` has a < or a > for each column."""
    return ["  ".join(row).rstrip() for row in align_columns([headings, *rows], alignments)]
