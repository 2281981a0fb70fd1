"""The training stages of a recipe, each cached in a directory that is named by its inputs."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

from agerouter.bundle.schema import BundleSettings
from agerouter.bundle.store import Bundle
from agerouter.cache import ensure_directory
from agerouter.corpus import InputError
from agerouter.storage import compute_digest, write_json

log = logging.getLogger(__name__)

PROBLEMS_FILENAME = "left-out.json"  # the rows that the stage could not use

# Trains into the bundle and saves it, and appends the unusable rows to the list.
type TrainFunction = Callable[[Bundle, list[InputError]], object]


@dataclass(frozen=True)
class StageRunner:
    """Runs each stage once, in a bundle of its own below `directory`."""

    directory: Path
    initial_settings: BundleSettings  # of each stage's empty bundle
    problems: list[InputError]  # receives every stage's errors, also those of a reused stage

    def run_stage(self, name: str, inputs: object, train: TrainFunction) -> Bundle:
        """Return the bundle of a stage, which is trained unless an intact one exists.

        Args:
            name: The stage's name.
            inputs: A JSON-like value with everything that the stage depends on.
            train: Trains the stage.
        """
        stage_directory = self.directory / f"{name}-{compute_digest(inputs)[:12]}"
        problems_path = stage_directory / PROBLEMS_FILENAME

        def train_stage() -> None:
            start_time = time.monotonic()
            stage_problems: list[InputError] = []
            bundle = Bundle(stage_directory, self.initial_settings.model_copy(deep=True), {})
            train(bundle, stage_problems)
            write_json(problems_path, [asdict(problem) for problem in stage_problems])
            log.info("%s: %.1f minutes", name, (time.monotonic() - start_time) / 60)

        if ensure_directory(stage_directory, train_stage):
            log.info("%s: reused", name)
        for fields in json.loads(problems_path.read_bytes()):
            problem = InputError(**fields)
            if problem not in self.problems:
                self.problems.append(problem)
        return Bundle.open(stage_directory)
