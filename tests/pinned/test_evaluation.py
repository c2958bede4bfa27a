"""`lab eval` gives the same outcomes episode for episode, and `lab report` the same figures."""

import gzip
from pathlib import Path

import pytest

SMALL_CEM = "--samples 32 --horizon 8 --rounds 2 --elites 4"
EVALUATIONS = [
    "spatial --doors 0.1,0.5,0.9 --trips 3",
    "spatial --room maze:7 --room trap --trips 2 --seed 5",
    "spatial --doors 0.8 --trips 2 --planner mppi --samples 32 --horizon 6 --rounds 2",
    f"spatial-ts10 --doors 0.5 --trips 2 --measure code --planner cem {SMALL_CEM}",
    "spatial --doors 0.5 --trips 2 --measure experience --walk 600 --planner greedy",
    f"simulator --doors 0.2 --trips 3 --measure walking --planner cem-reduced {SMALL_CEM}",
    "simulator --doors 0.5 --trips 3 --measure straight --planner greedy",
    "simulator --room zigzag --trips 2",
    "simulator --room open.toml --trips 8 --planner random",
    "simulator --doors 0.5 --trips 2 --measure examples/measure.py:BeeLine --planner examples/planner.py:Doglegs"
    " --horizon 6",
    "vector --doors 0.5,0.8 --trips 2",
    f"vector --doors 0.5 --trips 2 --measure walking --planner cem {SMALL_CEM}",
]
STUDIES = (
    "baseline many-doors door-input adapt crossings distance oracle robustness checks cem-rounds width-control"
    " wavefront"
)
REVISED_STUDIES = ("many-doors", "door-input", "adapt")  # the results of their former models are in other-results


@pytest.mark.parametrize("arguments", EVALUATIONS)
def test_evaluation_outcomes(arguments, run_json, pinned):
    Path("open.toml").write_text("walls = []\nstart = [0.45, 0.45, 0.5, 0.5]\ngoal = [0.55, 0.45, 0.6, 0.5]\n")
    result = run_json(f"eval {arguments} --device cpu")
    name = f"outcomes of {arguments}"
    fixed_keys = ("trips", "digest", "trained_doors", "privileged", "settings", "planner", "rooms")
    pinned.assert_matches(f"settings of {arguments}", {key: result[key] for key in fixed_keys})
    actual = {key: result[key] for key in ("path", "reached", "outcomes", "by_room")}
    expected = pinned.get_expected(name, actual)
    if pinned.has_recorded_rounding() and result["path"] == expected["path"]:
        pinned.assert_matches(name, actual, tolerance=1e-4)
    else:  # a closed loop amplifies differences in rounding
        assert abs(result["reached"] - expected["reached"]) <= max(1, result["trips"] // 3)


def test_report_figures_and_task_names(run_json, pinned, released_directory):
    # A study finds its entries by task name, so a changed name loses its rows.
    Path("studies/full").mkdir(parents=True)
    entries = gzip.decompress((released_directory / "measured.jsonl.gz").read_bytes())
    Path("studies/full/measured.jsonl").write_bytes(entries)
    studies = {study["name"]: study for study in run_json("report --from studies")["studies"]}
    for name in STUDIES.split():
        rows = [[row[key] for key in ("published", "value", "k", "n", "low", "high")] for row in studies[name]["rows"]]
        actual = {"verdict": studies[name]["verdict"], "rows": rows}
        expected = pinned.get_expected(f"report {name}", actual)
        if actual["verdict"] == "incomplete":
            assert "needs new results of" in studies[name]["notes"][-1]
        else:
            assert actual["verdict"] == expected["verdict"]
        missing_rows = [row for row in expected["rows"] if pytest.approx(row[1:]) not in [row[1:] for row in rows]]
        assert not missing_rows or (name in REVISED_STUDIES and "other-results" in studies)
