"""Two results, compared episode against episode."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from engine.results import EnvRecord, EpisodeResult, EvaluationResult, compute_success_rate, get_layout_key
from engine.statistics import SIGNIFICANCE_LEVEL, PairedCounts, Rate, compute_fisher_p_value
from engine.world.room import Room


@dataclass(frozen=True)
class Comparison:
    rates: tuple[Rate, Rate]  # on the episodes that both ran or, if there are none, on all of each
    paired: PairedCounts | None
    p: float  # by McNemar's test where episodes pair up, and by Fisher's where they do not
    rooms: list[tuple[Room | EnvRecord, PairedCounts]]
    unpaired_counts: tuple[int, int]
    differences: dict[str, tuple[Any, Any]]  # the settings that differ
    is_same_task: bool = True  # False if the results come from different layouts, so that `p` compares those too

    @property
    def is_significant(self) -> bool:
        return self.is_same_task and self.p < SIGNIFICANCE_LEVEL

    @property
    def test_name(self) -> str:
        return "exact McNemar" if self.paired else "exact Fisher"


def compare_results(first: EvaluationResult, second: EvaluationResult) -> Comparison:
    """Episodes pair up by seed, index and layout, whatever the room is called."""
    first_groups = _group_by_layout(first)
    second_groups = _group_by_layout(second)
    differences = _find_differences(first, second)
    shared_keys = [key for key in first_groups if key in second_groups]
    if first.settings.seed != second.settings.seed or not shared_keys:
        first_rate, second_rate = (
            compute_success_rate(episode for _, episodes in groups.values() for episode in episodes)
            for groups in (first_groups, second_groups)
        )
        is_same_task = first_groups.keys() == second_groups.keys()
        p = compute_fisher_p_value(first_rate, second_rate)
        return Comparison((first_rate, second_rate), None, p, [], (0, 0), differences, is_same_task)

    rooms = []
    all_pairs: list[tuple[bool, bool]] = []
    for key in shared_keys:
        layout, episodes = first_groups[key]
        pairs = [(one.reached, other.reached) for one, other in zip(episodes, second_groups[key][1], strict=False)]
        rooms.append((layout, PairedCounts.of(*zip(*pairs, strict=True))))
        all_pairs += pairs
    paired = PairedCounts.of(*zip(*all_pairs, strict=True))
    unpaired_counts = len(first.outcomes) - len(all_pairs), len(second.outcomes) - len(all_pairs)
    return Comparison(paired.rates, paired, paired.p, rooms, unpaired_counts, differences)


def _group_by_layout(result: EvaluationResult) -> dict[Hashable, tuple[Room | EnvRecord, Sequence[EpisodeResult]]]:
    """A layout that a stored result lists twice counts once. The step limit is part of the task."""
    return {
        (get_layout_key(layout), layout.max_steps if isinstance(layout, Room) else None): (layout, episodes)
        for layout, episodes in result.group_by_room()
    }


def _find_differences(first: EvaluationResult, second: EvaluationResult) -> dict[str, tuple[Any, Any]]:
    one = _list_conditions(first)
    other = _list_conditions(second)
    return {key: (one.get(key), other.get(key)) for key in one | other if one.get(key) != other.get(key)}


def _list_conditions(result: EvaluationResult) -> dict[str, Any]:
    planner = {
        "lambda" if key == "temperature" else key: value for key, value in result.planner.items() if key != "name"
    }
    settings = result.settings.model_dump(exclude=set(result.planner))
    return settings | planner | result.model_dump(include={"version", "device", "path", "privileged"})
