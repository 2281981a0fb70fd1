"""The documentation agrees with what the recipes measured on the shipped weights."""

import re

import pytest
from audio_factories import REPOSITORY_ROOT, SAMPLE_PATH, SAMPLE_TEXT, read_python_examples
from table_parsing import parse_table_rows

import agerouter
from agerouter.bundle.store import SHIPPED_BUNDLES_DIRECTORY, Bundle


def read_table_rows(page):
    """Return the header and body rows of all tables in `page`, without the separator lines."""
    rows = parse_table_rows((REPOSITORY_ROOT / page).read_text())
    return [row for row in rows if not re.fullmatch(r":?-+:?", row[0])]


def list_heading_anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("bundle_name", ["base", "parakeet"])
def test_published_results_name_shipped_weights(bundle_name):
    weights_files = Bundle.open(bundle_name).settings.weights_files
    filenames = ", ".join(weights.file for weights in weights_files)
    results = (REPOSITORY_ROOT / "recipes" / bundle_name / "results.md").read_text()
    assert f"Weights: {filenames}." in results


def test_readme_table_repeats_published_results():
    header, *result_rows = read_table_rows("recipes/parakeet/results.md")
    column_indices = list(map(header.index, ("Words", "stock", "no-context", "Automatic")))
    published_values = []
    for row in result_rows:
        if len(row) == len(header):
            published_values.append([row[index] for index in column_indices])
    readme_rows = read_table_rows("README.md")[1:6]
    assert len(readme_rows) == 5
    for _, *values in readme_rows:
        assert values in published_values


def test_documentation_links_have_existing_targets():
    pages = []
    for pattern in ("*.md", "docs/*.md", "recipes/*/README.md"):
        pages += REPOSITORY_ROOT.glob(pattern)
    for page in pages:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                assert anchor in list_heading_anchors(target), (page, path)


@pytest.mark.parametrize(("pattern", "max_megabytes"), [("base/*", 15), ("*/*", 60)])
def test_shipped_bundles_stay_below_size_limit(pattern, max_megabytes):
    byte_count = sum(path.stat().st_size for path in SHIPPED_BUNDLES_DIRECTORY.glob(pattern))
    assert 0 < byte_count < max_megabytes * 1e6


def test_transcribe_child_route_adult_sentence_is_exact():
    assert agerouter.load("base").transcribe(SAMPLE_PATH, route="child").text == SAMPLE_TEXT


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/audio.md",
        "docs/routing.md",
        "docs/speakers.md",
        "docs/live.md",
        "docs/context.md",
    ],
)
def test_python_examples_print_sample_text(page, monkeypatch, capsys):
    monkeypatch.chdir(REPOSITORY_ROOT)
    for example in read_python_examples(page):
        exec(example, {})
    assert SAMPLE_TEXT in capsys.readouterr().out
