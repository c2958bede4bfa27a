"""Panels that show the running result of an evaluation in the background."""

from collections.abc import Sequence

from rich.text import Text

from engine.statistics import Rate
from engine.world.room import NINE_DOORS
from lab_console.draw.colors import GREEN, MUTED, RED, to_css
from lab_console.draw.gauges import format_sparkline
from lab_console.formatting.numbers import format_rate
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

EPISODES_PER_DOOR = 8
ENV_EPISODE_COUNT = 20


class SuccessPanel(KeyValuePanel):
    """The number of successes at each of the nine doors."""

    def __init__(self) -> None:
        super().__init__("Reached, by door")

    def show_prompt(self) -> None:
        """Show how to start the evaluation."""
        prompt = f"Press t to run {EPISODES_PER_DOOR} trips at each of nine doors, in the background."
        self.show({}, Text(prompt, to_css(MUTED)))

    def show_counts(self, success_counts: Sequence[int], trained_doors: Sequence[float]) -> None:
        """Show `success_counts`, one for each door evaluated so far, and mark the `trained_doors`."""
        width = min(max((self.size.width - 6) // len(NINE_DOORS), 3), 6)
        labels = [f"{door:g}*"[1:] if door in trained_doors else f"{door:g}"[1:] for door in NINE_DOORS]
        bars = [bar * (width - 1) for bar in format_sparkline(success_counts, EPISODES_PER_DOOR)]
        fields: dict[str, str | Text] = {
            "door": "".join(label.ljust(width) for label in labels),
            "": Text("".join(bar.ljust(width) for bar in bars), to_css(GREEN)),
            f"of {EPISODES_PER_DOOR}": "".join(f" {count}".ljust(width) for count in success_counts),
        }
        summary = Text(format_rate(Rate(sum(success_counts), EPISODES_PER_DOOR * len(success_counts)), "trips"))
        if trained_doors:
            summary.append(" *trained", to_css(MUTED))
        self.show(fields, summary)


class EnvSuccessPanel(KeyValuePanel):
    """The outcome of each of the first episodes of an outside environment."""

    def __init__(self) -> None:
        super().__init__("Reached")

    def show_prompt(self) -> None:
        """Show how to start the evaluation."""
        self.show({}, Text(f"Press t to run {ENV_EPISODE_COUNT} trips in the background.", to_css(MUTED)))

    def show_outcomes(self, successes: Sequence[bool]) -> None:
        """Show one symbol for each finished episode, and the success rate."""
        symbols = Text.assemble(*(("✓", to_css(GREEN)) if success else ("✗", to_css(RED)) for success in successes))
        symbols.append("·" * (ENV_EPISODE_COUNT - len(successes)), to_css(MUTED))
        self.show({}, symbols, format_rate(Rate(sum(successes), len(successes)), "trips"))
