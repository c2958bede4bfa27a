import numpy as np
import pytest
from scipy.stats import spearmanr

from engine.envs.oracle import OracleModel, open_model
from engine.experiments.diagnose.heatmaps import compute_rank_correlation
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.experiments.interactive.episode import iter_episode_snapshots
from engine.experiments.interactive.room_episode import InteractiveEpisode
from engine.strategy import PlanSettings
from engine.world.episodes import EpisodeSpec
from engine.world.room import standard_room
from engine.world.simulator import roll

ROOM = standard_room(0.7)
SPEC = EpisodeSpec((0.3, 0.4), (0.7, 0.5), 3)
CEM = PlanSettings(measure="walking", planner="cem-reduced")


def test_interruptions_change_no_step():
    unwatched = RoomRunner(open_model("simulator"), ROOM, [SPEC], CEM, 1)
    expected = unwatched.env.positions.tolist()
    while not unwatched.done:
        unwatched.step()
        expected += unwatched.env.positions.tolist()
    episode = InteractiveEpisode(open_model("simulator"), ROOM, SPEC, CEM, 1)
    while not episode.runner.done:
        next(iter_episode_snapshots([episode], "none"))
        next(iter_episode_snapshots([episode], "none"))
        episode.step()
    assert episode.get_snapshot().trajectory.tolist() == expected


def test_open_loop_prediction_ignores_observations(monkeypatch):
    episode = InteractiveEpisode(open_model("simulator"), ROOM, SPEC, CEM, 1)
    wrong_room = standard_room(0.4)
    monkeypatch.setattr(OracleModel, "rollout", lambda _, view, actions: roll(wrong_room, view.code[:, None], actions))
    for _ in range(6):
        episode.step((5, 0))
    snapshot = episode.get_snapshot()
    assert snapshot.trajectory[-1] == pytest.approx((0.46875, 0.4), abs=1e-5)
    assert snapshot.open_loop_prediction[-1] == pytest.approx((0.6, 0.4), abs=1e-5)


def test_heatmaps_follow_the_room():
    episode = InteractiveEpisode(open_model("simulator"), ROOM, SPEC, CEM, 1)
    assert np.nanmax(np.abs(episode.get_snapshot("difference").heatmap)) < 0.01
    assert np.isnan(episode.get_snapshot("true").heatmap[6, 16])
    episode.set_room(standard_room(0.2))
    assert episode.get_snapshot("true").heatmap[6, 16] == pytest.approx(
        np.hypot(0.7 - 16.5 / 32, 0.5 - 6.5 / 32), abs=0.02
    )


def test_rank_correlation_agrees_with_scipy_on_ties_and_infinities():
    one, other = np.random.default_rng(0).integers(0, 6, (2, 200)).astype(float)
    other += one
    one[:9] = np.inf
    other[-5:] = np.nan
    assert compute_rank_correlation(one, other) == pytest.approx(spearmanr(one[:-5], other[:-5]).statistic)
    assert compute_rank_correlation(one, np.ones(200)) is None
