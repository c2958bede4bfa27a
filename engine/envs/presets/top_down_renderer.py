"""MuJoCo rendering of a maze from a static camera that looks straight down."""

from math import ceil, radians, tan
from typing import Any, NamedTuple

import mujoco
import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine.envs.frames import downsample_by_two

FIELD_OF_VIEW_DEGREES = 45.0
# Every maze has the scale of a 64 px frame taken from 8.8 cells above the floor.
PIXELS_PER_CELL = 64 / (2 * 8.8 * tan(radians(FIELD_OF_VIEW_DEGREES / 2)))
MARGIN_CELLS = 1.25
MIN_FRAME_SIZE = 64
HIDDEN_GROUP = 5  # a geom or site group that MuJoCo does not draw by default


class Background(NamedTuple):
    """The static geometry of a scene."""

    image: NDArray[np.uint8]  # [2 * size, 2 * size, 3], bottom row first as in OpenGL
    depth: NDArray[np.float32]  # [2 * size, 2 * size]; smaller is nearer
    frame: NDArray[np.uint8]  # [size, size, 3]: `image`, downsampled


def compute_frame_size(cell_count: int) -> int:
    """The side in pixels, a multiple of 8, of the frame of a maze that is `cell_count` cells across."""
    return max(MIN_FRAME_SIZE, 8 * ceil((cell_count + MARGIN_CELLS) * PIXELS_PER_CELL / 8))


def enable_blocks(model: Any, geom_ids: ArrayLike, is_enabled: ArrayLike) -> None:
    """Make each of the wall blocks `geom_ids` [n] solid and visible, or neither, by `is_enabled` [n]."""
    model.geom_contype[geom_ids] = is_enabled
    model.geom_conaffinity[geom_ids] = is_enabled
    model.geom_group[geom_ids] = np.where(is_enabled, 0, HIDDEN_GROUP)


class TopDownRenderer:
    """Draws at twice the frame size and averages, without shadows, reflections or multisampling.

    The static geometry is drawn once for each layout. A frame draws only the moving bodies and merges them by depth,
    which gives the same pixels as drawing the whole scene.
    """

    def __init__(self, model: Any, center: tuple[float, float], cell_size: float, cell_count: int) -> None:
        self.model = model
        frame_size = compute_frame_size(cell_count)
        self.cell_size = PIXELS_PER_CELL / frame_size  # on the floor, as a fraction of the frame's side
        side = 2 * frame_size
        model.vis.global_.offwidth = side
        model.vis.global_.offheight = side
        model.vis.global_.fovy = FIELD_OF_VIEW_DEGREES
        model.vis.quality.offsamples = 0
        model.vis.quality.shadowsize = 0
        self._camera = mujoco.MjvCamera()
        self._camera.lookat[:] = (*center, 0.0)
        self._camera.elevation = -90.0
        self._camera.azimuth = 90.0
        view_height = frame_size / PIXELS_PER_CELL * cell_size
        self._camera.distance = view_height / (2 * tan(radians(FIELD_OF_VIEW_DEGREES / 2)))

        self._gl_context = mujoco.GLContext(side, side)
        self._gl_context.make_current()
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._viewport = mujoco.MjrRect(0, 0, side, side)
        self._options = mujoco.MjvOption()
        self._scene = mujoco.MjvScene(model, maxgeom=model.ngeom + model.nsite)
        for flag in ("mjRND_SHADOW", "mjRND_REFLECTION", "mjRND_SKYBOX"):
            self._scene.flags[getattr(mujoco.mjtRndFlag, flag)] = False

    def render_background(self, data: Any) -> Background:
        """Draw the static geometry of the model as it is now."""
        image, depth = self.draw(data, mujoco.mjtCatBit.mjCAT_STATIC)
        return Background(image, depth, downsample_by_two(image))

    def render(self, data: Any, background: Background) -> NDArray[np.uint8]:
        """The frame [size, size, 3] of the moving bodies in `data` over `background`."""
        image, depth = self.draw(data, mujoco.mjtCatBit.mjCAT_DYNAMIC)
        visible = depth < background.depth
        frame = background.frame.copy()
        rows = np.flatnonzero(visible.any(axis=1)) // 2
        if rows.size:
            strip = slice(2 * rows[0], 2 * rows[-1] + 2)
            merged = np.where(visible[strip, :, None], image[strip], background.image[strip])
            frame[rows[0] : rows[-1] + 1] = downsample_by_two(merged)
        return frame[::-1]

    def draw(self, data: Any, categories: int) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """The full-resolution image and depth of the geoms in `categories`, bottom row first."""
        mujoco.mj_kinematics(self.model, data)  # `mj_step` leaves the body positions of the previous state
        mujoco.mjv_updateScene(self.model, data, self._options, None, self._camera, categories, self._scene)
        self._gl_context.make_current()
        mujoco.mjr_render(self._viewport, self._scene, self._context)
        side = self._viewport.width
        image = np.empty((side, side, 3), np.uint8)
        depth = np.empty((side, side), np.float32)
        mujoco.mjr_readPixels(image, depth, self._viewport, self._context)
        return image, depth
