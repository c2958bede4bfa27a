import subprocess
import sys

import numpy as np
import pytest

from tests.engine.data.synthetic import render_points, sample_actions, simulate_point

ACTIONS = sample_actions(0, 30)
FRAMES = render_points(simulate_point(ACTIONS))


def test_json_describes_the_dataset(lab):
    np.savez("a.npz", frames=FRAMES[:, :, :40], actions=(ACTIONS + 1) / 2)
    summary = lab.json("data", "a.npz")
    assert (summary["format"], summary["episodes"], summary["frames"]) == ("npz", 30, 390)
    assert (summary["frame_shape"], summary["dtype"], summary["action_size"]) == ([40, 48, 3], "uint8", 2)
    assert summary["episode_length"] == {"min": 13, "median": 13, "max": 13}
    assert summary["action_range"]["high"] == pytest.approx((ACTIONS.max((0, 1)) + 1) / 2)
    assert summary["neutral_action"] == [0.5, 0.5]
    assert {check["status"] for check in summary["checks"]} == {"passed"}


@pytest.mark.parametrize("frames", [FRAMES, FRAMES[..., 1] > 99, FRAMES / 127.5 - 1])
def test_text_shows_a_filmstrip_and_the_checks(lab, frames):
    np.savez("[red]a.npz", frames=frames, actions=ACTIONS)
    text = lab.text("data", "[red]a.npz", "--episode", 2, "--ascii")
    assert text.isascii()
    for expected in ("[red]a.npz (npz)", "episode 2, step 0", "episode 2, step 12", "alignment         passed"):
        assert expected in text


def test_keys_and_episode_are_validated(lab):
    np.savez("a.npz", front=FRAMES, wrist=FRAMES[:, :, :24], actions=ACTIONS)
    assert "--frames-key" in lab.refusal("data", "a.npz")
    assert lab.json("data", "a.npz", "--frames-key", "front")["frame_shape"] == [48, 48, 3]
    assert "below 30" in lab.refusal("data", "a.npz", "--frames-key", "front", "--episode", 30)


def test_a_failed_check_sets_the_exit_status_without_torch(tmp_path):
    np.savez(tmp_path / "a.npz", frames=FRAMES, actions=np.roll(ACTIONS, -1, 1))
    code = "import sys; sys.modules['torch'] = None; from lab_console.cli.main import program; program()"
    process = subprocess.run([sys.executable, "-c", code, "data", tmp_path / "a.npz"], capture_output=True, text=True)
    assert process.returncode == 2
    assert "alignment         failed" in process.stdout
    (line,) = process.stderr.splitlines()
    assert "shifted one row early" in line


def test_train_refuses_a_failed_check_before_it_creates_a_run(lab, tmp_path):
    np.savez("a.npz", frames=FRAMES, actions=np.roll(ACTIONS, 1, 1))
    assert "--ignore-check alignment" in lab.refusal("train", "--data", "a.npz", "--out", "run")
    assert not (tmp_path / "run").exists()
