"""Heatmaps over the built-in room of what a model predicts, beside the ground truth."""

import numpy as np
import torch

from engine.experiments.diagnose.metrics import compute_error_map
from engine.experiments.evaluate.room_runner import RoomRunner
from engine.strategy import COST_FUNCTIONS
from engine.tensors import to_array
from engine.world.arrival import arrival_at
from engine.world.geometry import Array, get_cell_centers


class EpisodeHeatmaps:
    """Those of a runner's first episode in its present room, each [size, size] and computed on first use.

    Row 0 lies at y = 0. A heatmap is NaN where the agent cannot be, and infinite where no path leads to the goal.
    """

    def __init__(self, runner: RoomRunner, size: int = 32) -> None:
        self.runner = runner
        self.size = size
        self._cache: dict[str, Array] = {}
        self._map_version = 0

    @property
    def is_in_room_widths(self) -> bool:
        """Whether the cost function has the unit of the true arrival time."""
        return self.runner.settings.measure in set(COST_FUNCTIONS) - {"code", "closest"}

    def get_heatmap(self, name: str) -> Array | None:
        """`measure`, `true`, `difference`, `error` or `code`. None for `none`, or if `code` is no map."""
        if name == "none":
            return None
        return self._compute_latent_map() if name == "code" else self.get_field(name)

    def get_field(self, name: str) -> Array:
        """One of the heatmaps that change only with the room and the cost function's map."""
        map_version = self.runner.agent.controller.cost_fn.get_map_version(0)
        if map_version != self._map_version:
            self._map_version = map_version
            self._cache = {name: field for name, field in self._cache.items() if name == "true"}
        if name not in self._cache:
            compute = {
                "measure": lambda: to_array(self.runner.compute_field(self.size)),
                "true": self._compute_arrival_time,
                "difference": self._compute_difference,
                "error": lambda: to_array(compute_error_map(self.runner.checkpoint, self.runner.room, self.size)),
            }[name]
            self._cache[name] = compute()
        return self._cache[name]

    def compute_rank_correlation(self) -> float | None:
        """That of the cost function with the true arrival time."""
        return compute_rank_correlation(self.get_field("measure"), self.get_field("true"))

    def count_reachability_errors(self) -> tuple[int, int]:
        """The cells that the cost function wrongly takes to have no path to the goal, and wrongly to have one."""
        cost = self.get_field("measure")
        arrival_time = self.get_field("true")
        false_unreachable = np.isinf(cost) & np.isfinite(arrival_time)
        false_reachable = np.isfinite(cost) & np.isinf(arrival_time)
        return int(false_unreachable.sum()), int(false_reachable.sum())

    def _compute_arrival_time(self) -> Array:
        is_free = ~np.isnan(self.get_field("measure"))
        times = np.full(is_free.shape, np.nan)
        times[is_free] = arrival_at(
            self.runner.room, self.runner.episodes[0].goal, get_cell_centers(self.size)[is_free]
        )
        return times

    def _compute_difference(self) -> Array:
        cost = self.get_field("measure")
        arrival_time = self.get_field("true")
        is_finite = np.isfinite(cost) & np.isfinite(arrival_time)
        if not self.is_in_room_widths and cost[is_finite].any():  # scale it to the same mean
            cost = cost * arrival_time[is_finite].mean() / cost[is_finite].mean()
        return np.subtract(cost, arrival_time, out=np.full(is_finite.shape, np.nan), where=is_finite)

    @torch.no_grad()
    def _compute_latent_map(self) -> Array | None:
        """How far each cell of a latent map stands out. Any other latent has no positions in the room."""
        view = self.runner.agent.controller.view
        if view.code.dim() != 4:
            return None
        deviation = view.code - view.code.flatten(2).median(2).values[..., None, None]
        return to_array(self.runner.agent.model.get_smoothing_fn(view.scene)(deviation[None])[0, 0].norm(dim=0))


def compute_rank_correlation(first: Array, second: Array) -> float | None:
    """Spearman's ρ over the cells that neither map leaves NaN. Infinity ranks last. None if either map is constant."""
    is_defined = ~np.isnan(first) & ~np.isnan(second)
    ranks = []
    for values in (first[is_defined], second[is_defined]):  # scipy.stats would take half a second to load
        _, tie_groups, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(counts) < 2:
            return None
        ranks.append((counts.cumsum() - counts / 2)[tie_groups])
    return float(np.corrcoef(ranks[0], ranks[1])[0, 1])
