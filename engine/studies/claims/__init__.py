"""What each study measures, and its criteria.

The texts are printed in reports, so they use the words of the write-ups and of the options.
"""

from collections.abc import Callable, Sequence

from engine.errors import make_unknown_name_error
from engine.studies.benchmarks import BENCHMARKS
from engine.studies.claims.adapt import ADAPT_STUDIES
from engine.studies.claims.extensions import EXTENSION_STUDIES
from engine.studies.claims.spatial import SPATIAL_STUDIES
from engine.studies.claims.vector import VECTOR_STUDIES
from engine.studies.study import Study
from engine.studies.tasks import StudySize

STUDIES: dict[str, Callable[[StudySize], Study]] = {
    **VECTOR_STUDIES,
    **ADAPT_STUDIES,
    **SPATIAL_STUDIES,
    **EXTENSION_STUDIES,
    **BENCHMARKS,
}


def find_studies(names: Sequence[str], size: StudySize) -> dict[str, Study]:
    """The studies of these `names`, or all if there are none."""
    for name in names:
        if name not in STUDIES:
            raise make_unknown_name_error("study", name, STUDIES)
    return {name: STUDIES[name](size) for name in names or STUDIES}
