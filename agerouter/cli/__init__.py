"""The command line, which only parses arguments and prints results.

A command imports its implementation when it runs, so that `--help` loads no large library.
Typer takes each option's name from its parameter, so the commands' parameter names are public.
"""

import io
import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated

import typer
from pydantic import ValidationError

from agerouter.cli import adapt, classify, experiments, models, results, serve, train, transcribe
from agerouter.cli.output import LogFormatter, print_error
from agerouter.errors import AgeRouterError, format_validation_error

COMMANDS: dict[str, Callable[..., None]] = {
    "transcribe": transcribe.transcribe_audio,
    "classify": classify.classify_audio,
    "adapt": adapt.adapt_to_speakers,
    "serve": serve.serve_api,
    "export": models.export_model,
    "attach": models.attach_model_to_bundle,
    "evaluate": results.evaluate_bundle,
    "score": results.score_hypotheses,
    "report": results.write_reports,
    "inspect": experiments.inspect_manifest,
    "run": experiments.run_recipe_file,
    "check": experiments.check_bundle,
    "benchmark": experiments.benchmark_bundle,
}

app = typer.Typer(
    help="Speech recognition that selects a model by the speaker's age.",
    no_args_is_help=True,
    add_completion=False,
    # The `whisper` command spells its options with underscores.
    context_settings={"token_normalize_func": lambda name: name.replace("_", "-")},
    pretty_exceptions_enable=False,
)
for command_name, command in COMMANDS.items():
    app.command(command_name)(command)
app.add_typer(train.app, name="train")


@app.callback(invoke_without_command=True)
def _print_version(
    show_version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.")
    ] = False,
) -> None:
    if show_version:
        print(f"agerouter {version('agerouter')}")
        raise typer.Exit


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit. An expected error is printed as one line, with exit status 1.

    Args:
        arguments: The command line without the program's name; by default `sys.argv[1:]`.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(LogFormatter())
    log = logging.getLogger("agerouter")
    log.setLevel(logging.INFO)
    log.handlers = [handler]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(arguments, prog_name="agerouter")
    except ValidationError as error:
        print_error(format_validation_error(error))
    except AgeRouterError as error:
        print_error(error)
    except OSError as error:
        print_error(f"{error}; check the path, its permissions and the free space")
    sys.exit(1)
