from engine.envs.presets import catalog


def test_envs_lists_missing_requirements(lab, monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda name: None if name == "ogbench" else name)
    monkeypatch.setattr(catalog, "has_renderer_library", lambda: False)
    entries = {entry["name"]: entry for entry in lab.json("envs")}
    assert entries["swm-tworoom"]["ready"]
    assert entries["diverse-maze"]["missing"] == ["EGL or OSMesa"]
    assert entries["ogbench-pointmaze-giant"]["missing"] == ["ogbench", "EGL or OSMesa"]
    text = lab.text("envs")
    assert "pip install --no-deps ogbench" in text
    assert "apt-get install libosmesa6" in text
