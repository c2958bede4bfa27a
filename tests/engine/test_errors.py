from engine.errors import InputError, make_unknown_name_error


def test_misspelled_name_suggests_closest_match():
    error = make_unknown_name_error("planner", "mpi", ["cem", "mppi"])
    assert isinstance(error, InputError)
    assert str(error) == "unknown planner 'mpi': did you mean 'mppi'?"


def test_unmatched_name_lists_all_choices():
    assert (
        str(make_unknown_name_error("planner", "a*", iter(["cem", "mppi"])))
        == "unknown planner 'a*': choose from cem, mppi"
    )
