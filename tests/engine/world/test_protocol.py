"""The write-up's figures that need no learned model: they depend on the simulator, the field and the planner."""

import pytest
import torch
from scipy.stats import fisher_exact

from engine.actions import clip_actions
from engine.world.episodes import sample_episode
from engine.world.room import NINE_DOORS, standard_room
from engine.world.rules import has_crossed_wall
from engine.world.simulator import roll


def count_oracle_successes(lab, measure):
    """The successes of the oracle model with the reduced CEM, in 24 episodes at each of three doors."""
    result = lab.json("eval", "simulator", "--doors", "0.1,0.5,0.9", "--measure", measure, "--planner", "cem-reduced")
    assert result["trips"] == 72
    return result["reached"]


def test_three_percent_of_first_iteration_candidates_cross_wall():
    room = standard_room(0.5)
    starts = torch.tensor([sample_episode(room, 100, index).start for index in range(200)])[:, None]
    actions = clip_actions(0.6 * torch.randn(200, 128, 50, 2, generator=torch.Generator().manual_seed(0)))
    has_crossed = has_crossed_wall(starts[..., 0], roll(room, starts, actions)[..., -1, :])
    assert has_crossed.float().mean() == pytest.approx(0.03, abs=0.01)


@pytest.mark.slow
def test_walking_distance_reaches_every_goal(lab):
    assert count_oracle_successes(lab, "walking") == 72


@pytest.mark.slow
def test_straight_line_distance_reaches_about_41_of_72(lab):
    success_count = count_oracle_successes(lab, "straight")
    assert fisher_exact([[success_count, 72 - success_count], [41, 31]]).pvalue > 0.05


def test_always_blocked_baseline_scores_82_percent():
    starts = torch.stack([torch.full((37,), 0.35), torch.linspace(0.05, 0.95, 37)], -1)
    actions = torch.tensor([[1.0, 0]] * 7)
    ends = torch.cat([roll(standard_room(door), starts, actions)[:, -1] for door in NINE_DOORS])
    assert (~has_crossed_wall(0.35, ends)).float().mean() == pytest.approx(0.82, abs=0.01)
