"""The declaration of an explainer, and the frames that it yields."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lab_console.explain.controls import Control

if TYPE_CHECKING:
    from lab_console.draw.cells import Drawable
    from lab_console.draw.scene import Scene

FRAME_INTERVAL = 1 / 24  # seconds

type ControlValues = dict[str, Any]  # by `Control.key`


@dataclass(frozen=True)
class ExplainerFrame:
    """One frame of an explainer's animation."""

    scene: "Scene"
    chart: "Drawable"
    fields: dict[str, str]  # labels and formatted values, for display
    metrics: dict[str, Any]  # for --json


@dataclass(frozen=True)
class Explainer:
    """An interactive computation. Declaring one must import neither torch nor SciPy, so that help stays fast."""

    summary: str
    equation: str  # one row of 80 columns, also with its symbols spelled out in ASCII
    description: str  # this and `suggestion` must fit in four rows of 80 columns
    suggestion: str  # an experiment to try
    method: str  # how it is computed, and which constants were fitted
    controls: Sequence[Control]
    # Takes the control values as keyword arguments. Each frame must be quick to compute, because a change of value
    # takes effect only between frames.
    iter_frames: Callable[..., Iterator[ExplainerFrame]]
    # Slow work that no control affects. It yields further keyword arguments for `iter_frames`, which are optional.
    load_resources: Callable[[], Iterable[dict[str, Any]]] = tuple
    # Returns the control values that a click on a point of the scene changes.
    handle_click: Callable[[ControlValues, tuple[float, float]], ControlValues] = lambda values, point: {}

    def get_defaults(self) -> ControlValues:
        """The default value of each control."""
        return {control.key: control.default for control in self.controls}

    def format_options(self, values: ControlValues) -> list[str]:
        """The command-line arguments that reproduce `values`. Defaults are omitted."""
        arguments = []
        for control in self.controls:
            if values[control.key] != control.default:
                arguments += [f"--{control.name}", control.format_value(values[control.key])]
        return arguments
