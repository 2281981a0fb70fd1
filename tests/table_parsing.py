"""Read the cells of Markdown tables in reports and pages."""

import re


def parse_table_rows(markdown):
    """Return the cells of every table line in `markdown`, including headers and separators."""
    lines = [line for line in markdown.splitlines() if line.startswith("|")]
    return [re.split(r" *\| *", line)[1:-1] for line in lines]
