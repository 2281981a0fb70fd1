"""The settings file of a recipe, whose keys docs/recipes.md describes."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, ValidationError

from agerouter.bundle.entries import StrictModel
from agerouter.bundle.schema import DEFAULT_BASE_MODEL
from agerouter.bundle.store import resolve_model_name
from agerouter.errors import AgeRouterError, format_validation_error
from agerouter.speakers.neural.config import NETWORK_NAMES, ClassifierTrainingConfig, NetworkName
from agerouter.types.age import AgeGroup, AgeLimits
from agerouter.types.lora import LoraConfig

TrainableRoute = Literal["child", "adult", "elderly", "general", "pooled", "matched"]
DATA_KEYS = ("manifest", "train", "dev", "test", "splits")
TEMPLATE_PATH = Path(__file__).with_name("template.toml")


class SplitShares(StrictModel):
    """The relative sizes of the splits of one manifest."""

    train: PositiveFloat = 0.6
    dev: PositiveFloat = 0.2
    test: PositiveFloat = 0.2


class Recipe(StrictModel):
    """The data, classifiers, routes and reports of an experiment."""

    base_model: str = DEFAULT_BASE_MODEL
    # The data: one manifest to split, or three manifests, or split lists of the public corpora.
    manifest: Path | None = None
    shares: SplitShares = SplitShares()
    seed: int = 0
    folds: int | None = Field(default=None, ge=2, le=100)  # to cross-validate the manifest in
    seeds: tuple[NonNegativeInt, ...] = ()  # the whole recipe is repeated for each
    train: Path | None = None
    dev: Path | None = None
    test: Path | None = None
    splits: Path | None = None
    corpora: Path | None = None
    tiers: str | tuple[str, ...] = ()  # the tiers of TextGrid and ELAN files that hold speech
    only: tuple[str, ...] = ()  # the corpora to use
    most_clips: int | None = Field(default=None, ge=1)  # of each group in each corpus and split
    # The number of test words to decode of each group in each corpus. All clips are classified.
    decoded_words: dict[AgeGroup, int] | None = None
    language: str | None = None  # of the rows that declare none
    detect_language: bool = False  # of the test clips, as for a user who gives no language
    matrix: bool | tuple[str, ...] = True  # also run every route, or these, on every test clip
    stock: bool = True  # also run the base model as its own library does
    age_limits: AgeLimits = AgeLimits()
    min_cost: PositiveFloat | None = None  # the bundle's threshold of that name

    classifiers: tuple[str, ...] = ()  # the first is the default, unless another is clearly better
    classifiers_of: str | None = None  # a bundle whose classifiers are copied
    # For each network, fields of ClassifierTrainingConfig.
    networks: dict[NetworkName, dict[str, Any]] = Field(default_factory=dict)
    routes_of: str | None = None  # a bundle whose routes are copied
    routes: dict[TrainableRoute, LoraConfig] = Field(default_factory=dict)
    beside: dict[str, Path] = Field(default_factory=dict)  # other recognisers' hypotheses, by name
    paper: bool = False  # also repeat the experiment of Hämäläinen et al.
    leaderboard: bool = False
    study: Literal["ku", "zhang", "ijaz"] | None = None  # is run instead of routing
    full_settings: bool = False  # use the settings of the study's paper instead of `networks`

    def copy_with_seed(self, seed: int) -> "Recipe":
        """Return a copy that uses `seed` for the split, every adapter and every network."""
        routes = {
            name: lora_config.model_copy(update={"seed": seed})
            for name, lora_config in self.routes.items()
        }
        networks = {
            name: self._get_network_settings(name) | {"seed": seed}
            for name in self.classifiers
            if name in NETWORK_NAMES
        }
        return self.model_copy(update={"seed": seed, "routes": routes, "networks": networks})

    def build_training_config(self, network: str, **overrides: Any) -> ClassifierTrainingConfig:
        """Return the recipe's settings for `network`, with `overrides` applied."""
        settings = self._get_network_settings(network) | overrides | {"network": network}
        return ClassifierTrainingConfig.model_validate(settings)

    def _get_network_settings(self, network: str) -> dict[str, Any]:
        settings_by_name = {str(name): settings for name, settings in self.networks.items()}
        return settings_by_name.get(network, {})


def read_recipe(
    path: Path,
    corpora: Path | None = None,
    manifest: Path | None = None,
    base_model: str | None = None,
) -> Recipe:
    """Read and validate a recipe. Paths in it are relative to its directory.

    Args:
        path: A TOML file, a directory with recipe.toml, or "template".
        corpora: The directory of the public corpora, which overrides the recipe's.
        manifest: A manifest that replaces the recipe's data.
        base_model: A model that overrides the recipe's.

    Raises:
        AgeRouterError: The file is missing or invalid, or its settings conflict.
    """
    path = _find_recipe_file(path, manifest)
    try:
        recipe = Recipe.model_validate(tomllib.loads(path.read_text(encoding="utf-8-sig")))
        for network in recipe.networks:
            recipe.build_training_config(network)
    except ValidationError as error:
        raise AgeRouterError(f"{path}: {format_validation_error(error)}") from None
    except ValueError as error:
        raise AgeRouterError(f"{path}: not TOML ({error})") from None
    _resolve_paths(recipe, path.parent)
    if manifest:
        for key in (*DATA_KEYS, "corpora"):
            setattr(recipe, key, None)
        recipe.manifest = manifest
    if corpora:
        recipe.corpora = corpora
    if base_model:
        recipe.base_model = resolve_model_name(base_model)
    _validate_recipe(recipe, path)
    return recipe


def _find_recipe_file(path: Path, manifest: Path | None) -> Path:
    if path.is_dir():
        path = path / "recipe.toml"
    if not path.is_file() and path.name == TEMPLATE_PATH.stem:
        if not manifest:
            raise AgeRouterError("name your corpus, like --manifest corpus.csv; or name a recipe")
        path = TEMPLATE_PATH
    if not path.is_file():
        raise AgeRouterError(
            f"{path}: no such recipe; check the path, or leave it out to run the template"
        )
    return path


def _resolve_paths(recipe: Recipe, directory: Path) -> None:
    """Prefix each path in `recipe` with `directory`, and each model name that exists there."""
    for key in (*DATA_KEYS, "corpora"):
        value = getattr(recipe, key)
        if value:
            setattr(recipe, key, directory / value)
    for key in ("base_model", "classifiers_of", "routes_of"):
        value = getattr(recipe, key)
        if value and (directory / value).exists():
            setattr(recipe, key, str(directory / value))
    recipe.beside = {name: directory / path for name, path in recipe.beside.items()}


def _validate_recipe(recipe: Recipe, path: Path) -> None:
    if recipe.folds and not recipe.manifest:
        raise AgeRouterError(f"{path}: 'folds' divides one manifest; name it as 'manifest'")
    if (recipe.folds or recipe.seeds) and (recipe.study or recipe.paper or recipe.leaderboard):
        raise AgeRouterError(f"{path}: a paper's tables have one split; remove 'folds' and 'seeds'")
    data_keys = {key for key in DATA_KEYS if getattr(recipe, key)}
    if data_keys not in ({"manifest"}, {"train", "dev", "test"}, {"splits"}):
        raise AgeRouterError(
            f"{path}: name the data once: as 'manifest' (or --manifest), "
            "as 'train', 'dev' and 'test', or as 'splits'"
        )
    if recipe.splits and not recipe.corpora:
        raise AgeRouterError(
            f"{path}: it runs on the public corpora; give their directory as --corpora"
        )
    age_classifiers = [
        name
        for name in recipe.classifiers
        if name not in NETWORK_NAMES or recipe.build_training_config(name).predicts_age
    ]
    if not (age_classifiers or recipe.classifiers_of or recipe.study):
        raise AgeRouterError(
            f'{path}: no classifier of age; add a line like classifiers = ["encoder"]'
        )
