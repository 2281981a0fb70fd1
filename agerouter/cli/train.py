"""The `train classifier` and `train adapter` commands."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from typer import Option, Typer

from agerouter.cli import options
from agerouter.cli.output import print_note, print_result, report_input_errors
from agerouter.errors import AgeRouterError
from agerouter.parallel import cluster
from agerouter.speakers.neural.config import (
    NETWORK_NAMES,
    ClassifierTarget,
    ClassifierTrainingConfig,
    FeatureName,
)
from agerouter.types.lora import LoraConfig

if TYPE_CHECKING:
    from agerouter.bundle.entries import ClassifierEntry
    from agerouter.bundle.store import Bundle
    from agerouter.corpus import InputError, Utterance

DEFAULT_LORA_CONFIG = LoraConfig()
NETWORK_DEFAULT = "depends on the network"
NETWORK_CHOICES = ", ".join(NETWORK_NAMES)

DevManifestPath = Annotated[
    Path, Option(help="A manifest of other speakers, for validation and model selection.")
]
TrainingBaseModel = Annotated[
    str | None,
    Option(
        help="A Hugging Face id, a directory or an openai .pt file.",
        show_default="the bundle's, or openai/whisper-base",
    ),
]
AgeLimitValues = Annotated[
    tuple[int, int, int] | None,
    Option(
        help="For a new bundle: the oldest child, youngest adult and youngest elderly age.",
        show_default="12 18 60",
    ),
]

app = Typer(help="Train into a new bundle, or add to one.", no_args_is_help=True)


class TrainingInputs(NamedTuple):
    """The bundle to train into, the usable rows of both manifests, and the others' errors."""

    bundle: Bundle
    training_set: list[Utterance]
    dev_set: list[Utterance]
    input_errors: list[InputError]


def _create_network_option(help_text: str, default_text: str | bool = False) -> Any:
    return Option(help=help_text, show_default=default_text, rich_help_panel="Networks only")


@app.command("classifier")
def train_bundle_classifier(
    train: options.ManifestPath,
    dev: DevManifestPath,
    output: options.OutputDirectory,
    classifier: Annotated[
        str, Option(help=f"An SVM: opensmile, egemaps or encoder. A network: {NETWORK_CHOICES}.")
    ] = "opensmile",
    base_model: TrainingBaseModel = None,
    device: options.Device = "auto",
    age_limits: AgeLimitValues = None,
    tiers: options.Tiers = None,
    scheduler: options.SchedulerAddress = None,
    target: Annotated[
        ClassifierTarget | None, _create_network_option("The classes to predict.", "age-group")
    ] = None,
    features: Annotated[
        FeatureName | None,
        _create_network_option("The input features; any network accepts any.", NETWORK_DEFAULT),
    ] = None,
    pca: Annotated[
        bool | None, _create_network_option("Keep 95% of the features' variance.", NETWORK_DEFAULT)
    ] = None,
    per_sex: Annotated[
        bool | None, _create_network_option("Train a model for each sex, and one that selects it.")
    ] = None,
    augment: Annotated[
        bool | None, _create_network_option("Perturb the channel and the voice.", "augment")
    ] = None,
    epochs: Annotated[
        int | None, _create_network_option("The number of passes over TRAIN.", NETWORK_DEFAULT)
    ] = None,
    batch_size: Annotated[
        int | None, _create_network_option("The number of windows in a step.", "32")
    ] = None,
    learning_rate: Annotated[
        float | None, _create_network_option("The peak learning rate.", NETWORK_DEFAULT)
    ] = None,
    seed: Annotated[int | None, _create_network_option("The random seed.", "0")] = None,
) -> None:
    """Fit the SVM for 20 values of C, or train a network, and keep the best dev UAR."""
    from agerouter.speakers.features import require_classifier
    from agerouter.training.networks import train_network
    from agerouter.training.reports import format_classifier_report
    from agerouter.training.svm import train_classifier

    network_options = {
        "target": target,
        "features": features,
        "pca": pca,
        "per_sex": per_sex,
        "augment": augment,
        "epochs": epochs,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
    }
    overrides = {key: value for key, value in network_options.items() if value is not None}
    name = classifier.lower()
    require_classifier(name)
    fit_classifier: Callable[..., ClassifierEntry]
    if name in NETWORK_NAMES:
        config = ClassifierTrainingConfig.model_validate({"network": name, **overrides})
        name = config.classifier_name
        fit_classifier = partial(train_network, training=config)
    elif overrides:
        option_name = min(overrides).replace("_", "-")
        raise AgeRouterError(
            f"--{option_name} is for networks, and {name} is an SVM; "
            f"omit it, or choose a --classifier from {NETWORK_CHOICES}"
        )
    else:
        fit_classifier = partial(train_classifier, name=name, base_model=base_model)
    bundle, training_set, dev_set, input_errors = _read_inputs(
        output, train, dev, age_limits, tiers
    )
    with cluster(scheduler):
        entry = fit_classifier(bundle, training_set, dev_set, input_errors, device=device)
    print_result(format_classifier_report(name, entry))
    report_input_errors(input_errors)


@app.command("adapter")
def train_bundle_adapter(
    train: options.ManifestPath,
    dev: DevManifestPath,
    route: Annotated[
        str, Option(help="child, adult, elderly, general, or the control pooled or matched.")
    ],
    output: options.OutputDirectory,
    base_model: TrainingBaseModel = None,
    language: Annotated[
        str | None, Option(help="The language of rows that state none. Detected unless given.")
    ] = None,
    epochs: int = DEFAULT_LORA_CONFIG.epochs,
    rank: int = DEFAULT_LORA_CONFIG.rank,
    learning_rate: float = DEFAULT_LORA_CONFIG.learning_rate,
    replay: Annotated[
        float, Option(help="The fraction of clips drawn from the other groups in TRAIN.")
    ] = DEFAULT_LORA_CONFIG.replay,
    degraded: Annotated[
        float, Option(help="The fraction of clips that get babble, clipping and a codec.")
    ] = DEFAULT_LORA_CONFIG.degraded,
    strength: Annotated[
        float, Option(help="The scale of the weight update; lower harms other groups less.")
    ] = DEFAULT_LORA_CONFIG.strength,
    long_strength: Annotated[
        float, Option(help="A further scale for over 11.5 s of audio, and in exports.")
    ] = DEFAULT_LORA_CONFIG.long_strength,
    average: Annotated[
        bool, Option("--average", help="Average it with the route's present adapter.")
    ] = False,
    decoder: Annotated[
        bool, Option(help="Adapt Whisper's decoder too.")
    ] = DEFAULT_LORA_CONFIG.decoder,
    dev_clips: Annotated[
        int, Option(help="The maximum number of dev clips to decode after each epoch.")
    ] = DEFAULT_LORA_CONFIG.dev_clips,
    seed: int = DEFAULT_LORA_CONFIG.seed,
    device: options.Device = "auto",
    age_limits: AgeLimitValues = None,
    tiers: options.Tiers = None,
) -> None:
    """Fine-tune one route's LoRA adapter and keep the best dev WER. Run it again to resume."""
    from agerouter.bundle.store import Bundle, get_shipped_bundle_directory
    from agerouter.training.adapters import train_route
    from agerouter.training.reports import format_route_report

    lora_config = LoraConfig(
        epochs=epochs,
        rank=rank,
        learning_rate=learning_rate,
        replay=replay,
        degraded=degraded,
        strength=strength,
        long_strength=long_strength,
        decoder=decoder,
        dev_clips=dev_clips,
        seed=seed,
    )
    bundle, training_set, dev_set, input_errors = _read_inputs(
        output, train, dev, age_limits, tiers
    )
    if not bundle.settings.classifiers:  # a bundle cannot route without one
        shipped_directory = get_shipped_bundle_directory(base_model or bundle.settings.base_model)
        bundle.copy_classifiers_from(Bundle.open(shipped_directory))
    trained_route = train_route(
        bundle,
        route,
        training_set,
        dev_set,
        input_errors,
        tuning=lora_config,
        average=average,
        language=language,
        base_model=base_model,
        device=device,
    )
    print_result(format_route_report(route.lower(), trained_route))
    report_input_errors(input_errors)


def _read_inputs(
    bundle_directory: Path,
    train_path: Path,
    dev_path: Path,
    age_limit_values: tuple[int, int, int] | None,
    tiers: str | None,
) -> TrainingInputs:
    from agerouter.bundle.store import Bundle
    from agerouter.corpus import read_manifest
    from agerouter.types.age import AgeLimits

    age_limits = AgeLimits(*age_limit_values) if age_limit_values else None
    bundle = Bundle.open_or_create(bundle_directory, age_limits)
    train_manifest = read_manifest(train_path, bundle.settings.age_limits, tiers=tiers)
    dev_manifest = read_manifest(dev_path, bundle.settings.age_limits, tiers=tiers)
    input_errors = train_manifest.problems + dev_manifest.problems
    if input_errors:
        print_note(f"leaving out {len(input_errors)} row(s), such as {input_errors[0].error}")
    return TrainingInputs(bundle, train_manifest.utterances, dev_manifest.utterances, input_errors)
