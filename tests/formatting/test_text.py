from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.statistics import Rate
from lab_console.formatting import glossary
from lab_console.formatting.curves import compute_throughput, describe_term_changes, list_loss_names, smooth_loss
from lab_console.formatting.names import elide_middle, format_short_name
from lab_console.formatting.numbers import format_rate
from lab_console.formatting.runs import format_total_loss


def test_glossary_page_is_current():
    assert (Path(__file__).parents[2] / "docs" / "glossary.md").read_text("utf-8") == glossary.format_markdown()


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("bundled:spatial", "spatial"),
        ("runs/vector-door-0.8.safetensors", "vector-door-0.8"),
        ("/data/runs/mine/model.safetensors", "mine"),
        ("runs/mine/@examples/my_model.py:Tiny", "mine"),
        (".", "."),
    ],
)
def test_short_name_identifies_model(model, expected):
    assert format_short_name(model) == expected


def test_elision_keeps_both_ends():
    assert [elide_middle("spatial-maze-12", width) for width in (15, 10, 1)] == ["spatial-maze-12", "spat…ze-12", "…"]


def test_rate_names_what_it_counts():
    assert format_rate(Rate(21, 37), "crossings") == "21 of 37 crossings (41–71%)"


def test_stages_are_listed_and_explained():
    stages = ["detector", "scene", "scene", "prediction"]
    rows = [{"step": 10 * index, "seconds": index, "total": 1, stage: 1} for index, stage in enumerate(stages, 1)]
    assert list_loss_names(rows) == ["total", "detector", "scene", "prediction"]
    expected = "jumps at step 20, from detector to scene; at step 40, from scene to prediction"
    assert [describe_term_changes(rows), describe_term_changes(rows[1:3])] == [expected, ""]
    assert format_total_loss({"total": 0.5, "scene": 0.5}) == "scene loss 0.5"
    assert format_total_loss({"total": 2, "spread": 1, "time_similarity": 1}) == "loss 2 with time-similarity"


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 300), st.integers(1, 300))
def test_curves_keep_the_jump_and_the_speed(early_count, late_count):
    losses = [{"total": 1}] * early_count + [{"total": 10, "late": 9}] * late_count
    rows = [{"step": 10 * index, "seconds": index / 4} | loss for index, loss in enumerate(losses, 1)]
    assert set(smooth_loss(rows, "total")[1]) == {1, 10}
    assert np.nanmax(smooth_loss(rows, "late")[1]) == 9
    assert set(compute_throughput(rows)[1]) == {40}
