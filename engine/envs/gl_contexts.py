"""Let several Gymnasium MuJoCo environments share a process.

Gymnasium 1.4's offscreen viewer renders in, and frees its resources from, whichever GL context is current. With two
instances in a worker, one would show the other's textures.
"""

import sys
from functools import cache
from typing import Any


def isolate_gymnasium_viewers() -> None:
    """Make each viewer select its own GL context. Does nothing until an environment has imported the viewer."""
    if module := sys.modules.get("gymnasium.envs.mujoco.mujoco_rendering"):
        _patch_viewer_class(module.OffScreenViewer)


@cache
def _patch_viewer_class(viewer_class: Any) -> None:
    original_render = viewer_class.render
    original_free = viewer_class.free

    def render(viewer: Any, *arguments: Any, **options: Any) -> Any:
        viewer.make_context_current()
        return original_render(viewer, *arguments, **options)

    def free(viewer: Any) -> None:
        if (resources := vars(viewer).pop("con", None)) is not None:
            viewer.make_context_current()
            resources.free()
        original_free(viewer)

    viewer_class.render = render
    viewer_class.free = free
