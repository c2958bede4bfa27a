"""The release's examples and the Python blocks of its manual run unchanged."""

import re
import shlex

import pytest


@pytest.mark.usefixtures("run_json")
@pytest.mark.parametrize("page", ["adapting", "extending", "formats", "wavefront", "world"])
def test_released_manual_page_runs(page, lab, released_directory):
    text = (released_directory / "manual" / f"{page}.txt").read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", text, re.M | re.S)
    assert blocks
    namespace = {"__name__": "__main__"}
    for language, block in blocks:
        if language == "python":
            exec(compile(block, page, "exec"), namespace)
            continue
        for line in block.splitlines():
            process = lab(*shlex.split(line.removeprefix("$ lab")))
            assert process.returncode == 0, process.stderr
