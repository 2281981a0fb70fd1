"""The studies that a recipe can name as `study`."""

import pkgutil

from agerouter.evaluation.reports.blocks import Block
from agerouter.experiments.studies.study import Study

# Each function takes a Study and yields report blocks. It is imported only when it runs.
STUDIES = {
    "ku": "ku:replicate_ku",
    "zhang": "zhang:replicate_zhang",
    "ijaz": "ijaz:replicate_ijaz",
}


def run_study(name: str, study: Study) -> list[Block]:
    """Run the study `name` on the data and settings of `study`, and return its report."""
    replicate = pkgutil.resolve_name(f"agerouter.experiments.studies.{STUDIES[name]}")
    return list(replicate(study))
