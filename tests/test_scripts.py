"""Test `scripts/create-venv`, with this interpreter behind wrapper scripts."""

import shutil
import subprocess
import sys

import pytest
from audio_factories import REPOSITORY_ROOT

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
OTHER_PYTHON = "echo 2.7"
# This wrapper skips pip, whose installation takes seconds.
REAL_PYTHON = f'''
case "$*" in
    *_base_executable*) echo "$0" ;;
    "-m venv"*) exec "{sys.executable}" "$@" --without-pip ;;
    *) exec "{sys.executable}" "$@" ;;
esac'''

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def create_venv(tmp_path):
    """Run the script where `python3` is another version and the versioned shim fails."""
    write_script(tmp_path / "shims/python3", OTHER_PYTHON)
    write_script(tmp_path / f"shims/python{VERSION}", "exit 127")
    (tmp_path / "shims/ls").symlink_to(shutil.which("ls"))
    environment = {"PATH": f"{tmp_path}/shims:{tmp_path}/bin", "HOME": str(tmp_path)}
    command = [REPOSITORY_ROOT / "scripts/create-venv", VERSION, tmp_path / "venv"]
    return lambda: subprocess.run(command, env=environment, capture_output=True, text=True)


def get_venv_version(tmp_path):
    output = subprocess.check_output([tmp_path / "venv/bin/python", "--version"], text=True)
    return output.split()[1].rpartition(".")[0]


@pytest.mark.parametrize(
    "path", [f"bin/python{VERSION}", f".pyenv/versions/{VERSION}.9/bin/python3"]
)
def test_create_venv_broken_shim_finds_other_interpreter(create_venv, tmp_path, path):
    write_script(tmp_path / path, REAL_PYTHON)
    assert create_venv().returncode == 0
    assert get_venv_version(tmp_path) == VERSION


def test_create_venv_no_interpreter_downloads_with_uv(create_venv, tmp_path):
    write_script(tmp_path / "download/python", REAL_PYTHON)
    marker = tmp_path / "installed"
    write_script(
        tmp_path / "bin/uv",
        f'[ "$2" = install ] && : > {marker} && exit\n'
        f"[ -f {marker} ] && echo {tmp_path}/download/python",
    )
    assert create_venv().returncode == 0
    assert get_venv_version(tmp_path) == VERSION


def test_create_venv_other_version_environment_is_replaced(create_venv, tmp_path):
    write_script(tmp_path / f"bin/python{VERSION}", REAL_PYTHON)
    write_script(tmp_path / "venv/bin/python", OTHER_PYTHON)
    (tmp_path / "venv/pyvenv.cfg").touch()
    assert create_venv().returncode == 0
    assert get_venv_version(tmp_path) == VERSION


def test_create_venv_unrelated_directory_is_not_cleared(create_venv, tmp_path):
    write_script(tmp_path / f"bin/python{VERSION}", REAL_PYTHON)
    write_script(tmp_path / "venv/notes", "")
    assert "not a virtual environment" in create_venv().stderr
    assert (tmp_path / "venv/notes").exists()


def test_create_venv_no_interpreter_prints_one_line_error(create_venv):
    result = create_venv()
    [line] = result.stderr.splitlines()
    assert result.returncode == 1
    assert f"Python {VERSION} was not found" in line
