"""Evaluation results and their comparisons as lines of text."""

from collections.abc import Iterator, Sequence

from engine.comparison import Comparison
from engine.results import (
    EnvRecord,
    EpisodeResult,
    EvaluationResult,
    compute_mean_path_ratio,
    compute_success_rate,
    summarize_episodes,
)
from engine.statistics import PairedCounts, format_p_value
from engine.world.room import Room
from lab_console.draw.gauges import format_bar
from lab_console.formatting.numbers import format_rate
from lab_console.formatting.tables import format_table

MAX_ROWS = 30  # of more rooms, only those that stand out are listed


def format_result(result: EvaluationResult) -> list[str]:
    """A row for each room, and the warnings."""
    groups = result.group_by_room()
    listed = groups
    if len(groups) > MAX_ROWS:
        listed = [group for group in groups if compute_success_rate(group[1]).fraction < 1][:MAX_ROWS]
    rows = [_format_row(layout.name, result.get_distribution_shift(layout), episodes) for layout, episodes in listed]
    if len(groups) > 1:
        rows.append(_format_row("all", None, result.outcomes))
    headings = ["room", "to the model", "trips reached", "95%", "", "path ratio"]
    if result.env_identity is not None:
        headings = ["environment", "", "trips reached", "95%", "", ""]
        rows = [(*row[:-1], "") for row in rows]
    lines = [_format_heading(result), *format_table(headings, rows, "<<>><>")]
    if len(listed) < len(groups):
        lines.append(f"Of {len(groups):,} rooms, {len(listed)} with a miss are listed. --json holds them all.")
    timing = f"{result.seconds:.1f} s on {result.device} ({result.path}), seed {result.settings.seed}."
    return [*lines, *_list_warnings(result), timing]


def format_comparison(comparison: Comparison, first: EvaluationResult, second: EvaluationResult) -> list[str]:
    """The differing settings, the paired counts and the verdict."""
    lines = []
    for label, result in (("A", first), ("B", second)):
        lines += [f"{label}: {_format_heading(result)}", *_list_warnings(result)]
    if comparison.differences:
        rows = [(key, *map(_format_setting, values)) for key, values in comparison.differences.items()]
        lines += ["", *format_table(("differing setting", "A", "B"), rows, "<<<")]
    first_rate, second_rate = comparison.rates
    if comparison.paired:
        lines += ["", *_format_pairs(comparison, comparison.paired, first, second)]
    else:
        first_text, second_text = (format_rate(rate, "trips") for rate in comparison.rates)
        lines += [
            "",
            f"They share no trip, so nothing is paired: A reached the goal in {first_text}, B in {second_text}.",
        ]
    if not comparison.is_same_task:
        return [*lines, "They ran in different layouts, so no test can say which model is better."]
    verdict = "The difference is not significant"
    if comparison.is_significant:
        verdict = f"{'A' if first_rate.fraction > second_rate.fraction else 'B'} reaches significantly more goals"
    return [*lines, f"{verdict} ({comparison.test_name}, {format_p_value(comparison.p)})."]


def _format_pairs(comparison: Comparison, total: PairedCounts, *results: EvaluationResult) -> list[str]:
    listed = comparison.rooms
    if len(listed) > MAX_ROWS:
        listed = [(layout, counts) for layout, counts in listed if counts.only_first or counts.only_second][:MAX_ROWS]
    rows = [_format_paired_row(layout.name, _format_shifts(layout, results), counts) for layout, counts in listed]
    if len(comparison.rooms) > 1:
        rows.append(_format_paired_row("all", "", total))
    heading = "room" if results[0].env_identity is None else "environment"
    lines = format_table((heading, "", "trips A reached", "trips B reached", "only A", "only B"), rows, "<<>>>>")
    if any(comparison.unpaired_counts):
        lines.append(
            "Left out for want of a partner: {:,} trips of A, and {:,} of B.".format(*comparison.unpaired_counts)
        )
    return lines


def _format_heading(result: EvaluationResult) -> str:
    privilege = " (privileged: it sees the true room)" if result.privileged else ""
    return f"{result.model} · {result.settings.measure}{privilege} · {result.settings.planner}"


def _list_warnings(result: EvaluationResult) -> Iterator[str]:
    counts = summarize_episodes(result.outcomes)
    if result.failure:
        yield f"This model failed its check: {result.failure}."
    if counts["unreachable"]:
        yield f"In {counts['unreachable']:,} of {counts['trips']:,} trips the measure found the goal unreachable."
    if counts["flat"]:
        yield f"In {counts['flat']:,} of {counts['trips']:,} trips the cost was flat in some search."
    if not result.complete:
        yield f"Interrupted: {result.planned_episode_count - counts['trips']:,} trips were not made."


def _format_row(name: str, shift: str | None, episodes: Sequence[EpisodeResult]) -> tuple[str, ...]:
    rate = compute_success_rate(episodes)
    path_ratio = compute_mean_path_ratio(episodes)
    ratio_text = "-" if path_ratio is None else f"{path_ratio:.2f}"
    return name, shift or "", rate.count_text, rate.interval_text, format_bar(rate.fraction, 12), ratio_text


def _format_paired_row(name: str, shifts: str, counts: PairedCounts) -> tuple[str, ...]:
    return name, shifts, *map(str, (*counts.rates, counts.only_first, counts.only_second))


def _format_shifts(layout: Room | EnvRecord, results: Sequence[EvaluationResult]) -> str:
    return "/".join(dict.fromkeys(result.get_distribution_shift(layout) or "" for result in results))


def _format_setting(value: object) -> str:
    if value in (None, ()):
        return "-"
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
