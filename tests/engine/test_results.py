from engine.results import resolve_rooms
from engine.settings import EvalSettings


def test_equally_named_layouts_get_distinct_names(tmp_path):
    (tmp_path / "trap.toml").write_text("walls = []")
    rooms = resolve_rooms(EvalSettings.parse({"rooms": ["trap", str(tmp_path / "trap.toml"), "trap"]}))
    assert [(room.name, len(room.walls)) for room in rooms] == [("trap", 3), ("trap (2)", 0)]
