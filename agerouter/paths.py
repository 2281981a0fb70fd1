"""Removal of local directories from text that users share, such as bundles and reports."""

import re

# A directory's name neither starts with white space nor ends where the next path would start.
DIRECTORY_NAME_PATTERN = r"""(?!\s)[^/\\:;\n]++(?<![\s'"])(?<!\s~)(?<!\s\.\.)"""
# This matches a root or a parent directory, and then every directory up to the file's name.
DIRECTORY_PREFIX_PATTERN = re.compile(
    rf"(?<![\w./\\])(?:[A-Za-z]:|~|\.\.)?[/\\]++(?:{DIRECTORY_NAME_PATTERN}[/\\]++)*(?=[^\s/\\])"
)


def remove_directories(text: str) -> str:
    """Reduce each path in `text` that is absolute, or starts with `..` or `~`, to its last name."""
    return DIRECTORY_PREFIX_PATTERN.sub("", text)
