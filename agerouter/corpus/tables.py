"""Tables in any supported file format: delimited text, JSON Lines, Parquet and workbooks."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from agerouter.corpus.columns import HEADINGS_BY_FIELD, TableHeader, select_header
from agerouter.corpus.delimited import read_delimited_rows
from agerouter.corpus.json_lines import parse_json_lines
from agerouter.corpus.rows import ManifestRow, find_blank_keys, format_cell
from agerouter.corpus.toolkits.hugging_face import is_hugging_face_manifest, select_audio_heading
from agerouter.corpus.toolkits.nemo import convert_nemo_row
from agerouter.corpus.workbooks import WORKBOOK_SUFFIXES, read_workbook_rows
from agerouter.errors import ManifestError
from agerouter.formats.text_files import MAX_UNPACKED_MB, check_unpacked_size, read_lines
from agerouter.storage import JsonRecord

JSON_LINES_SUFFIXES = (".jsonl", ".json", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", *JSON_LINES_SUFFIXES, *WORKBOOK_SUFFIXES)
UNSUPPORTED_WORKBOOK_SUFFIXES = (".xls", ".ods", ".numbers")
PARQUET_BATCH_SIZE = 256


def read_table(
    path: Path, key_headings: Sequence[str] = HEADINGS_BY_FIELD["audio"]
) -> Iterator[ManifestRow | str]:
    """Yield each row of a table, or an error message for a row that is malformed.

    Args:
        path: The file. Its suffix or first character selects the format.
        key_headings: The header is a row that has one of these.

    Raises:
        ManifestError: If the file is unreadable, in an unsupported format, or has no header.
    """
    is_hugging_face = is_hugging_face_manifest(path)
    for row in _read_rows(path, key_headings):
        if is_hugging_face and isinstance(row, ManifestRow):
            row = select_audio_heading(row)
        yield row


def _read_rows(path: Path, key_headings: Sequence[str]) -> Iterator[ManifestRow | str]:
    suffix = path.suffix.lower()
    if suffix in UNSUPPORTED_WORKBOOK_SUFFIXES:
        raise ManifestError(f"{path}: {suffix} files are not read; save it as .xlsx or CSV UTF-8")
    if suffix in WORKBOOK_SUFFIXES:
        return read_workbook_rows(path, key_headings)
    if suffix == ".parquet":
        return _read_parquet_rows(path, key_headings)
    lines = read_lines(path)
    first_line = next((line for line in lines if line.strip()), "")
    if suffix in JSON_LINES_SUFFIXES or first_line.lstrip().startswith("{"):
        return _read_json_rows(path, lines)
    return read_delimited_rows(path, lines, key_headings)


def _read_json_rows(path: Path, lines: Sequence[str]) -> Iterator[ManifestRow | str]:
    for item in parse_json_lines(path, lines):
        yield item if isinstance(item, str) else _convert_record(path, item.location, item.record)


def _read_parquet_rows(path: Path, key_headings: Sequence[str]) -> Iterator[ManifestRow]:
    """Yield the rows without their nested and binary columns, which may hold the audio itself."""
    import pyarrow as pa  # type: ignore[import-untyped]
    from pyarrow.parquet import ParquetFile  # type: ignore[import-untyped]

    batches = []
    byte_count = 0
    try:
        with path.open("rb") as file, ParquetFile(file) as parquet_file:
            headings = [
                column.name
                for column in parquet_file.schema_arrow
                if not pa.types.is_nested(column.type) and "binary" not in str(column.type)
            ]
            select_header(path, [TableHeader(0, headings)], key_headings)  # only to validate it
            for batch in parquet_file.iter_batches(PARQUET_BATCH_SIZE, columns=headings):
                byte_count += batch.nbytes
                check_unpacked_size(path, byte_count, MAX_UNPACKED_MB)
                batches.append(batch)
    except (OSError, pa.ArrowException) as error:
        raise ManifestError(f"{path}: cannot be read as Parquet ({error}); copy it again") from None
    records = itertools.chain.from_iterable(batch.to_pylist() for batch in batches)
    for row_number, record in enumerate(records, 1):
        yield _convert_record(path, f"{path}:{row_number}", record)


def _convert_record(path: Path, location: str, record: JsonRecord) -> ManifestRow:
    cells = {key: format_cell(value) for key, value in record.items()}
    row = ManifestRow(location, cells, path.parent, blank_headings=find_blank_keys(record))
    return convert_nemo_row(row)
