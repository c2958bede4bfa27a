"""The model view: what the encoder receives, what the predictor expected, and how far the two differ."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical

from engine.card import SIMULATOR
from lab_console.draw.chart import Chart
from lab_console.draw.colors import MUTED, to_css
from lab_console.draw.model_view import build_latent_drawings, describe_latent
from lab_console.draw.scene import Mark, Scene
from lab_console.formatting.names import format_short_name
from lab_console.tui.widgets.canvas import Canvas
from lab_console.tui.widgets.key_value_panel import KeyValuePanel

if TYPE_CHECKING:
    from engine.experiments.interactive.episode import BaseSnapshot
    from engine.experiments.interactive.model_view import ModelView

CHART_STEP_INCREMENT = 30  # a chart's x axis grows by this many steps at a time
MIN_ERROR_SCALE = 0.5  # so that small prediction errors are drawn small
JEPA_EXPLANATION = (
    "A JEPA (joint-embedding predictive architecture) has two parts. The encoder turns each observation into a latent. "
    "The predictor takes a latent and an action, and predicts the next latent. Nothing predicts pixels. The planner "
    "searches for actions whose predicted latents lead to the goal's."
)
SIMULATOR_EXPLANATION = "The simulator is no JEPA: it reads the true position in place of the image, and never errs."


class ModelViewPanel(Vertical):
    """The two images above the latents. It takes the place of the first tab's other panels."""

    SCOPED_CSS = False  # the class `-wide` is the screen's
    DEFAULT_CSS = """
    ModelViewPanel {
        display: none;
        Canvas { width: 5fr; }
        KeyValuePanel { width: 8fr; height: 1fr; }
        #prediction-errors { width: 8fr; }
        #goal-latent { display: none; }
    }
    .-wide ModelViewPanel {
        KeyValuePanel { width: 10fr; }
        #prediction-errors { width: 5fr; }
        #goal-latent { display: block; }
    }
    """

    def __init__(self) -> None:
        super().__init__()
        self.observation_canvas = Canvas("Observation")
        self.goal_canvas = Canvas("Goal image")
        self.summary_panel = KeyValuePanel("Model view")
        self.predicted_canvas = Canvas("Predicted latent")
        self.actual_canvas = Canvas("Actual latent")
        self.goal_latent_canvas = Canvas("Goal latent", id="goal-latent")
        self.error_canvas = Canvas("Prediction error", id="prediction-errors")
        self.predicted_canvas.border_subtitle = "by the predictor"
        self.actual_canvas.border_subtitle = "by the encoder"
        self.goal_latent_canvas.border_subtitle = "by the encoder"
        self._view: ModelView | None = None

    def compose(self) -> ComposeResult:
        yield Horizontal(self.observation_canvas, self.goal_canvas, self.summary_panel)
        yield Horizontal(self.predicted_canvas, self.actual_canvas, self.goal_latent_canvas, self.error_canvas)

    def show(self, snapshot: BaseSnapshot, location: Mapping[str, str], note: Text) -> None:
        """Show `snapshot`. `location` is the field that names its room or environment."""
        view = snapshot.model_view
        is_jepa = view.architecture != SIMULATOR
        errors = snapshot.prediction_errors
        unit = "typical steps" if view.actual.keypoint else "latent std" if is_jepa else "room widths"
        fields = {
            "JEPA" if is_jepa else "model": format_short_name(snapshot.model),
            "latent": describe_latent(view.actual),
            **location,
            "step": f"{snapshot.steps} of {snapshot.max_steps}" + (f", error {errors[-1]:.2f}" if errors else ""),
        }
        notes = [note]
        if self.screen.has_class("-wide") and self.screen.has_class("-tall"):
            explanations = [JEPA_EXPLANATION if is_jepa else SIMULATOR_EXPLANATION, _explain_drawing(view)]
            notes += [Text(f"\n{explanation}", to_css(MUTED)) for explanation in explanations]
        self.summary_panel.show(fields, *notes)
        if view is self._view:
            return
        self._view = view
        self.observation_canvas.show(Scene.from_image(view.observation))
        self.observation_canvas.border_subtitle = "{1}×{0} pixels".format(*view.observation.shape)
        self.goal_canvas.show(Scene.from_image(view.goal_image))
        actual, goal, predicted = build_latent_drawings([view.actual, view.goal, view.predicted or view.actual])
        self.actual_canvas.show(actual)
        self.goal_latent_canvas.show(goal)
        self.predicted_canvas.show(
            predicted if view.predicted else Scene(marks=[Mark((0.5, 0.5), "no step yet", MUTED)])
        )
        self.error_canvas.show(build_error_chart(errors))
        self.error_canvas.border_subtitle = f"in {unit}"


def get_step_limits(step_count: int) -> tuple[int, int]:
    """Return the x limits of a chart over an episode that has taken `step_count` steps."""
    return 0, CHART_STEP_INCREMENT * math.ceil((step_count + 1) / CHART_STEP_INCREMENT)


def build_error_chart(prediction_errors: Sequence[float]) -> Chart:
    """Chart the prediction error of each step."""
    step_count = len(prediction_errors)
    max_error = max((MIN_ERROR_SCALE, *filter(math.isfinite, prediction_errors)))
    curves = {"": (range(1, step_count + 1), prediction_errors)}
    return Chart(curves, "step", x_limits=get_step_limits(step_count), y_limits=(0, max_error))


def _explain_drawing(view: ModelView) -> str:
    if view.actual.keypoint:
        return "The latents are drawn on the map of free space that the model reads from the image, in its pixels."
    if view.actual.is_map:
        return "Each cell of a latent is drawn by how far its channels lie from those of the median cell."
    return "Each bar is one number of a latent. The order of the bars has no meaning."
