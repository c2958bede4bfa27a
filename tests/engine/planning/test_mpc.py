import pytest
import torch

from engine.actions import clip_actions
from engine.envs.oracle import open_model
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.strategy import PlanSettings
from engine.world.episodes import sample_episode
from engine.world.room import standard_room


def test_chunked_costs_equal_unchunked_costs(monkeypatch):
    room = standard_room(0.3)
    episodes = [sample_episode(room, 1, index) for index in range(2)]
    runner = RoomRunner(open_model("spatial"), room, episodes, PlanSettings(measure="code"), 1)
    actions = torch.randn(2, 20, 6, 2, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = runner.agent.controller.compute_costs(runner.active, actions)
        monkeypatch.setattr("engine.planning.mpc.MAX_CHUNK_ELEMENTS", {"cpu": 10_000})
        actual = runner.agent.controller.compute_costs(runner.active, actions)
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize(
    ("action", "expected"),
    [([-3.0], [-1]), ([0.5], [0.5]), ([3.0, 4], [0.6, 0.8]), ([0.3, 0.4], [0.3, 0.4]), ([2.0, -2, 0.5], [1, -1, 0.5])],
)
def test_actions_are_clipped_to_the_disc_or_the_box(action, expected):
    assert clip_actions(torch.tensor([action])).tolist() == [pytest.approx(expected)]
