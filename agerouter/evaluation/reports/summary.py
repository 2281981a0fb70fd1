"""The prose of a report: the findings, the setup that was evaluated, and the notes."""

from collections.abc import Mapping, Sequence
from typing import Any

from agerouter.evaluation.results import ALL, Results, ScoresByGroup, SubsetScores, WerChange
from agerouter.types.decoding import DEFAULT_DECODING

MAX_DESCRIBED_SYSTEMS = 3
CONTEXT_DESCRIPTIONS = {
    True: "context on (each speaker's clips together)",
    False: "context off (each clip alone)",
}
LANGUAGE_DESCRIPTIONS = {"auto": "detected", "each row's": "as listed, or else detected"}
GROUP_DESCRIPTIONS = {
    "child": "children",
    "teen": "teenagers",
    "adult": "adults",
    "elderly": "the elderly",
}


def describe_findings(results: Results) -> str:
    """Say how automatic routing, or without it each other system, changes each group's WER."""
    groups = _select_scored_groups(results.groups)
    if not groups:
        return "No clip has both a text and a transcript, so there is no WER."
    scores = next(iter(groups.values()))
    systems = list(scores.automatic)[:1] or list(scores.others)[:MAX_DESCRIBED_SYSTEMS]
    if not systems:
        return "There is one system, so nothing is compared."
    return " ".join(_describe_system(results, system) for system in systems)


def _select_scored_groups(scores_by_group: ScoresByGroup) -> dict[str, SubsetScores]:
    return {group: scores for group, scores in scores_by_group.items() if scores and group != ALL}


def _describe_system(results: Results, system: str) -> str:
    """Return a sentence for each effect of `system`, with the groups that it applies to."""
    groups_by_template: dict[str, list[str]] = {}
    for description, scores in _list_reported_subsets(results, system):
        comparison = scores.comparisons[system]
        if system in scores.unrouted:
            template = "leaves {} to the baseline"
        elif comparison.is_significant:
            template = "raises the WER of {}" if comparison.change > 0 else "lowers the WER of {}"
            description += f" from {scores.baseline.wer:.1f} to {comparison.wer:.1f}"
        elif comparison.change_interval:
            template = "makes no clear difference to {}"
        else:
            template = "cannot be judged on so few speakers for {}"
        groups_by_template.setdefault(template, []).append(description)

    subject = f"Against {results.baseline}, {system}"
    if system in results.classifiers:
        subject = "Automatic routing"
    sentences = []
    for template, descriptions in groups_by_template.items():
        sentences.append(f"{subject} {template.format(_join_with_and(descriptions))}.")
        subject = "It"
    return " ".join(sentences)


def _list_reported_subsets(results: Results, system: str) -> list[tuple[str, SubsetScores]]:
    """Return a description and the scores of each group, and of each corpus's hidden loss.

    A loss of `system` in one corpus must not be masked by its gain in another.
    """
    groups = _select_scored_groups(results.groups)
    subsets = [(_describe_group(group), scores) for group, scores in groups.items()]
    if len(results.corpora) < 2:
        return subsets
    for corpus, scores_by_group in results.corpora.items():
        for group, scores in _select_scored_groups(scores_by_group).items():
            is_worse_overall = _is_significantly_worse(groups[group].comparisons[system])
            if _is_significantly_worse(scores.comparisons[system]) and not is_worse_overall:
                subsets.append((_describe_group(group, corpus), scores))
    return subsets


def _describe_group(group: str, corpus: str = "") -> str:
    description = GROUP_DESCRIPTIONS.get(group, "speakers of unknown age")
    return f"{description} of {corpus}" if corpus else description


def _is_significantly_worse(change: WerChange) -> bool:
    return change.is_significant and change.change > 0


def _join_with_and(items: Sequence[str]) -> str:
    if len(items) == 1:
        return items[0]
    return f"{', '.join(items[:-1])} and {items[-1]}"


def describe_setup(results: Results) -> dict[str, str]:
    """Return a sentence for each of `base_model`, `routes`, `decoding` and `normaliser`."""
    normaliser = f"Normaliser: {results.normaliser}."
    if not results.classifiers and not results.classes:
        return {
            "base_model": f"Baseline: {results.baseline}.",
            "routes": "Routes: none.",
            "decoding": "Decoding: outside agerouter.",
            "normaliser": normaliser,
        }
    decoding = results.decoding or {}
    base_model = decoding.get("base_model") or decoding.get("by") or "not recorded"
    return {
        "base_model": f"Base model: {base_model}.",
        "routes": f"Routes: {_describe_routes(results)}.",
        "decoding": f"Decoding: {_describe_decoding(decoding)}.",
        "normaliser": normaliser,
    }


def format_setup(results: Results) -> str:
    """Return the sentences of `describe_setup` as one paragraph."""
    return " ".join(describe_setup(results).values())


def _describe_routes(results: Results) -> str:
    routes = [f"{name} {'on' if enabled else 'off'}" for name, enabled in results.routes.items()]
    if results.decoding and results.decoding.get("general_route"):
        routes.append("general on (the base model, for short clips)")
    description = ", ".join(routes) or "none"
    if results.classifiers:
        description += f"; classifier: {next(iter(results.classifiers))}"
    return description


def _describe_decoding(decoding: Mapping[str, Any]) -> str:
    """List the search, the options that differ from their defaults, the precision and language."""
    if not decoding:
        return "none"
    phrases = []
    is_external = "by" in decoding  # a wrapped host or an endpoint, whose search is unknown
    if "search" in decoding:  # the engine's own, which no option changes
        phrases.append(decoding["search"])
    elif not (decoding.get("beam_size") or decoding.get("temperature") or is_external):
        phrases.append("greedy")
    for option, default in DEFAULT_DECODING.model_dump(mode="json").items():
        value = decoding.get(option, default)
        json_value = list(value) if isinstance(value, tuple) else value
        if json_value != default:
            phrases.append(f"{option} {value}")
    if decoding.get("precision"):
        phrases.append(decoding["precision"])
    if decoding.get("context") is not None:
        phrases.append(CONTEXT_DESCRIPTIONS[decoding["context"]])
    language = decoding.get("language")
    if language:
        phrases.append(f"language {LANGUAGE_DESCRIPTIONS.get(language, language)}")
    return ", ".join(phrases)


def list_notes(results: Results) -> list[str]:
    """Return the cautions, and sentences about inputs that were not scored as usual."""
    notes = []
    if results.problems:
        notes.append(f"Problems with the input, listed in results.json: {len(results.problems)}.")
    if results.clips_without_text:
        treatment = "only classified" if results.classifiers or results.classes else "left out"
        notes.append(f"{results.clips_without_text} clips have no text and were {treatment}.")
    if results.disfluencies_ignored:
        corpora = ", ".join(
            f"{corpus} ({clip_count} clips)"
            for corpus, clip_count in results.disfluencies_ignored.items()
        )
        notes.append(f"Fillers, fragments and immediate repeats were ignored in: {corpora}.")
    # The first caution precedes the notes, because it reports any flaw of the bundle as a test.
    return [*results.cautions[:1], *notes, *results.cautions[1:]]
