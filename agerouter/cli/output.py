"""Print results to standard output, and everything else to standard error.

The names of files and speakers are untrusted text, so control characters are printed as escapes.
"""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from agerouter.errors import escape_unprintable

if TYPE_CHECKING:
    from agerouter.corpus import InputError
    from agerouter.evaluation.results import Results


def print_record(record: dict[str, Any]) -> None:
    """Print `record` as one line of JSON."""
    print(json.dumps(record), flush=True)


def print_result(text: object) -> None:
    """Print `text` to standard output, keeping its newlines and tabs."""
    print(escape_unprintable(text, allowed_characters="\n\t"), flush=True)


def print_note(note: str) -> None:
    """Print `note` to standard error, as one line."""
    print(escape_unprintable(note), file=sys.stderr, flush=True)


def print_error(error: object) -> None:
    """Print `error` to standard error, as one line that starts with "error:"."""
    print_note(f"error: {error}")


def print_reports(reports: Iterable[str]) -> None:
    """Print each report as soon as it is ready, followed by an empty line."""
    for report in reports:
        print_result(f"{report}\n")


def print_report_path(output_directory: Path) -> None:
    """Print where the HTML report in `output_directory` is."""
    print_note(f"The full report is {output_directory / 'report.html'}")


def report_input_errors(input_errors: Sequence[InputError]) -> None:
    """Print the errors of the inputs that were skipped, and exit with status 1 if there are any."""
    for input_error in input_errors:
        print_error(input_error.error)
    if input_errors:
        raise typer.Exit(1)


def report_evaluation(results: Results, output_directory: Path) -> None:
    """Print the input errors, then the results so that they remain on the screen.

    Raises:
        typer.Exit: With status 1, if an input was skipped.
    """
    for input_error in results.problems:
        print_error(input_error.error)
    print_result(results)
    print_report_path(output_directory)
    if results.problems:
        raise typer.Exit(1)


class LogFormatter(logging.Formatter):
    """Formats a log record as its message alone, with control characters escaped."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escape_unprintable(record.message)


class ErrorCollector:
    """Prints each failed input in order while a batch continues, and then sets the exit status."""

    def __init__(self, jsonl: bool) -> None:
        self._jsonl = jsonl
        self._has_failed = False

    def mark_failed(self) -> None:
        """Record a failure that the caller has already printed."""
        self._has_failed = True

    def report_error(self, identifying_fields: Mapping[str, object], error: object) -> None:
        """Print and record `error`. In JSON Lines, its record starts with `identifying_fields`."""
        self.mark_failed()
        if self._jsonl:
            print_record({**identifying_fields, "error": str(error)})
        else:
            print_error(error)

    def exit_if_failed(self) -> None:
        """Exit with status 1 if any failure was recorded."""
        if self._has_failed:
            raise typer.Exit(1)
