"""The cells of a maze preset, which can be opened and closed in mid-episode."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from engine.errors import InputError

type Cell = tuple[int, int]  # row from the top of the frame, and column


class MazeEditError(InputError):
    """An edit was refused before it reached the environment, which is therefore unchanged."""


@dataclass(frozen=True)
class Maze:
    """A grid of cells, centered in a square frame."""

    shape: tuple[int, int]  # rows, columns
    cell_size: float  # as a fraction of the frame's side
    walls: frozenset[Cell]
    blocks: frozenset[Cell]  # the cells for which the simulator has a wall block, enabled or not
    occupied_cells: Mapping[str, Cell]  # of the agent, the start and the goal

    def get_cell_center(self, cell: Cell) -> tuple[float, float]:
        """The center of `cell`, as fractions of the frame with y up."""
        row, column = (index + 0.5 - count / 2 for index, count in zip(cell, self.shape, strict=True))
        return 0.5 + column * self.cell_size, 0.5 - row * self.cell_size

    def find_cell(self, point: tuple[float, float]) -> Cell:
        """The cell that holds `point`, in the coordinates of `get_cell_center`. It may lie outside the grid."""
        x, y = ((value - 0.5) / self.cell_size for value in point)
        return int((self.shape[0] / 2 - y) // 1), int((self.shape[1] / 2 + x) // 1)

    def check_walls(self, walls: frozenset[Cell]) -> None:
        """Raise MazeEditError unless `walls` can replace the present ones."""
        for cell in walls ^ self.walls:
            if not all(0 < index < count - 1 for index, count in zip(cell, self.shape, strict=True)):
                raise MazeEditError("only the cells inside the maze's outer wall can be edited")
            if cell not in self.blocks:
                raise MazeEditError("this environment can only open its own walls, and close them again")
            for name, occupied_cell in self.occupied_cells.items():
                if cell == occupied_cell:
                    raise MazeEditError(f"the {name} is in this cell, so it cannot become a wall")


@runtime_checkable
class EditableMaze(Protocol):
    """An environment whose walls can change until its next `reset`."""

    def get_maze(self) -> Maze:
        """The present state of the cells."""

    def set_walls(self, walls: frozenset[Cell]) -> None:
        """Replace the walls, for the physics and the renderer. The agent keeps its position and velocity."""
