"""The training settings of the studies' models, by name. A name is part of the keys of stored results."""

from typing import Any

from engine.studies.recipes.spatial import SPATIAL_RECIPES
from engine.studies.recipes.vector import VECTOR_RECIPES

RECIPES: dict[str, dict[str, Any]] = {**SPATIAL_RECIPES, **VECTOR_RECIPES, "keypoint": {"model": "keypoint"}}
