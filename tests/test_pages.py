"""Run the examples of the manual's pages on each interface. test_server.py has the server's."""

import re
import shlex

import pytest
from audio_factories import REPOSITORY_ROOT, SAMPLE_TEXT, read_python_examples


@pytest.fixture
def run_page_examples(cli, capsys, tmp_path, monkeypatch):
    """Run a page's commands and then its Python examples in `tmp_path`, and return the output."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(REPOSITORY_ROOT / "examples")

    def run_examples(page):
        output = ""
        for command in re.findall(r"^agerouter (.*)$", (REPOSITORY_ROOT / page).read_text(), re.M):
            result = cli(*shlex.split(command))
            assert result.status == 0
            output += result.out
        for example in read_python_examples(page):
            exec(example, {})
        return output + capsys.readouterr().out

    return run_examples


def test_wrap_page_examples_print_sample_text_and_write_report(run_page_examples, cli, tmp_path):
    # faster-whisper loads a directory named `base` instead of downloading that model.
    cli("export", "--route", "baseline", "--format", "ctranslate2", "-o", "base")
    assert SAMPLE_TEXT in run_page_examples("docs/wrap.md")
    assert (tmp_path / "results/report.html").exists()


@pytest.mark.parametrize("page", ["docs/export.md", "docs/own-models.md"])
def test_model_page_examples_print_sample_text(run_page_examples, page):
    assert SAMPLE_TEXT in run_page_examples(page)


def test_command_line_page_examples_write_subtitles(run_page_examples, tmp_path):
    run_page_examples("docs/command-line.md")
    assert "-->" in (tmp_path / "subtitles/sample.srt").read_text()
