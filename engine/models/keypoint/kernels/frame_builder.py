"""Kernels whose jobs are frames of any size. Each lane holds one pixel of a row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.models.kernels.ir_builder import FLOAT, INT, LANES, VECTOR, Array, IRBuilder, Operand, Value
from engine.models.kernels.jit import CpuTarget, Kernel

MARGIN = 8  # pixels around a scratch image that may be read and written; they are initially 0
FLOAT_BYTES = 4

type PixelIndex = tuple[Operand, Operand, Operand]  # image, row, column


@dataclass(frozen=True)
class Images:
    """A stack of images whose size is known only at run time."""

    origin: Array
    image_stride: Value
    row_stride: Value

    def get_row(self, index: PixelIndex) -> Array:
        """The floats from `index` on."""
        image, y, x = index
        return Array(self.origin.get_address(self.image_stride * image + self.row_stride * y + x), FLOAT, (0,))

    def get_image(self, image: Operand) -> "Images":
        """The stack from `image` on."""
        return Images(self.get_row((image, 0, 0)), self.image_stride, self.row_stride)

    def __getitem__(self, index: PixelIndex) -> Value:
        return self.get_row(index)[0]

    def __setitem__(self, index: PixelIndex, value: Operand) -> None:
        self.get_row(index)[0] = value

    def load_vector(self, index: PixelIndex) -> Value:
        """The `LANES` pixels from `index` on."""
        return load_vector(self.get_row(index), 0)

    def store_vector(self, index: PixelIndex, vector: Operand) -> None:
        """Write the `LANES` pixels from `index` on."""
        Array(self.get_row(index).pointer, VECTOR, (0,))[0] = vector


def load_vector(floats: Array, offset: Operand) -> Value:
    """The `LANES` elements of `floats` from `offset` on."""
    return Array(floats.get_address(offset), VECTOR, (0,))[0]


class FrameBuilder(IRBuilder):
    """A builder with a workspace of scratch images for each thread. A large frame would overflow a thread's stack."""

    def __init__(self) -> None:
        super().__init__()
        self.height = self.add_int_argument()
        self.width = self.add_int_argument()
        self._row_stride = self.add_int_argument()
        self._image_stride = self.add_int_argument()
        workspace_size = self.add_int_argument()
        workspace_count = self.add_int_argument()
        workspaces = self.add_tensor_argument(FLOAT, 0)
        self.add_int_argument()  # counts the threads that have started
        counter = self._arguments.get_address(self._argument_count)
        thread_index = self.emit(INT, f"atomicrmw add {counter}, i64 1 monotonic")
        self.has_workspace = thread_index.compare("slt", workspace_count)
        workspace = workspaces.get_address(thread_index * workspace_size)
        with self.if_then(self.has_workspace):
            self.instructions.append(f"call void @llvm.memset({workspace}, i8 0, {workspace_size * FLOAT_BYTES}, i1 0)")
        self._workspace = Array(workspace, FLOAT, (0,)).get_subarray((self._row_stride + 1) * MARGIN)
        self.scratch_image_count = 0

    def add_images_argument(self) -> Images:
        """Declare the next argument as a contiguous tensor [..., height, width]."""
        return Images(self.add_tensor_argument(FLOAT, 0), self.height * self.width, self.width)

    def allocate_images(self, count: int) -> Images:
        """Scratch images of the calling thread, each with a margin."""
        origin = Array(self._workspace.pointer, FLOAT, (0,)).get_address(self._image_stride * self.scratch_image_count)
        self.scratch_image_count += count
        return Images(Array(origin, FLOAT, (0,)), self._image_stride, self._row_stride)

    def loop_over_pixels(self, step: int = 1, margin: int = 0) -> Iterator[tuple[Value, Value]]:
        """Loop over the rows and every `step`-th column of a frame that is extended by `margin` on each side."""
        for y in self.loop(self.height + margin, start=-margin):
            for x in self.loop(self.width + margin, step, start=-margin):
                yield y, x

    def copy_images(self, source: Images, destination: Images, count: int) -> None:
        """Copy the first `count` images of `source`, without their margins."""
        for image in self.loop(count):
            for y in self.loop(self.height):
                rows = (destination.get_row((image, y, 0)).pointer, source.get_row((image, y, 0)).pointer)
                arguments = ", ".join(map(str, (*rows, self.width * FLOAT_BYTES)))
                self.instructions.append(f"call void @llvm.memcpy({arguments}, i1 false)")

    def get_columns(self, x: Value) -> Value:
        """The vector of the `LANES` column indices from `x` on."""
        lanes = ", ".join(f"float {float(lane)}" for lane in range(LANES))
        return Value(self, VECTOR, f"<{lanes}>") + self.cast(x, FLOAT)

    def mask_to_frame(self, vector: Value, x: Value) -> Value:
        """`vector`, which starts at column `x`, with 0 beyond the frame's last column."""
        return self.get_columns(x).compare("olt", self.cast(self.width, FLOAT)).select(vector, 0)


class FrameKernel:
    """The function of a `FrameBuilder`, compiled for `target`."""

    def __init__(self, builder: FrameBuilder, target: CpuTarget) -> None:
        self._kernel = Kernel(builder, target)
        self._scratch_image_count = builder.scratch_image_count

    def __call__(self, scenes_shape: tuple[int, ...], *arguments: Tensor | int) -> None:
        """Run one job for each of the scenes [n, channels, height, width]."""
        frame_count, _, height, width = scenes_shape
        row_stride = (math.ceil(width / LANES) + 1) * LANES + 2 * MARGIN  # a row's last vector may overrun it
        image_stride = (height + 2 * MARGIN + 1) * row_stride  # the odd row keeps images from aliasing in the cache
        workspace_count = min(frame_count, torch.get_num_threads())
        workspace_size = self._scratch_image_count * image_stride
        workspaces = torch.empty(workspace_count * workspace_size, dtype=torch.float32, device="cpu")
        layout = (height, width, row_stride, image_stride, workspace_size, workspace_count)
        self._kernel(*layout, workspaces, 0, *arguments, job_count=frame_count)
