"""The Adapt tab in an outside environment."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from engine.settings import AdaptSettings
from lab_console.draw.scene import Scene
from lab_console.tui.adaptation_session import AdaptationRequest, AdaptationSnapshot
from lab_console.tui.pickers import choose_env, shorten_model_name
from lab_console.tui.screens.adapt_base import ADAPTATION_BINDINGS, LEARN_BINDING, AdaptationScreen


class EnvAdaptScreen(AdaptationScreen):
    """The environment's latest frame, as the agent explores it."""

    HELP = """The agent explores the environment, and the model learns from what it failed to predict. The curves say
    how many held-out sequences it predicts right, here and in the world that it was first trained in. There is no map
    of its error, since that needs the true dynamics.

    Try: choose an environment that the model has not seen with l, and let it learn. Then press d to plan with it."""
    BINDINGS: ClassVar[list[BindingType]] = [
        LEARN_BINDING,
        *ADAPTATION_BINDINGS,
        Binding("l", "choose_env", "env", tooltip="Choose another environment"),
    ]
    TRIAL_NOUN = "sequences"
    START_HINT = "Space sets it off. l chooses another environment."

    def __init__(self) -> None:
        assert self.lab.env
        request = AdaptationRequest(shorten_model_name(self.lab.model), self.lab.env, AdaptSettings())
        super().__init__(request)
        self._shared_selection = self.lab.model, self.lab.env  # as of this screen's last use

    def on_screen_resume(self) -> None:
        """Follow the model and the environment of the other tabs, unless that would interrupt unsaved fine-tuning."""
        if self.lab.env and (self.lab.model, self.lab.env) != self._shared_selection and not self.has_unsaved_work:
            self._shared_selection = self.lab.model, self.lab.env
            self.switch_model(shorten_model_name(self.lab.model), self.lab.env)

    def on_unmount(self) -> None:
        self.submit_cleanup(self.session.close_env)

    def build_scene(self, snapshot: AdaptationSnapshot | None) -> Scene | None:
        return None if snapshot is None or snapshot.frame is None else Scene.from_image(snapshot.frame)

    def action_choose_env(self) -> None:
        choose_env(self, lambda env: self.update_request(target=env), str(self.request.target))
