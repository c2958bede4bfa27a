"""What a study found, as the reports show it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from engine.statistics import Rate
from engine.studies.criteria import CriterionResult
from engine.studies.quantities import FailedEpisode, Value, format_value
from engine.studies.store import ResultStore

NOT_RUN = "not run"
INCOMPLETE = "incomplete"
REPRODUCED = "reproduced"
type Published = Value | str | None


@dataclass(frozen=True)
class StudyRow:
    """A measured value beside the published one."""

    model: str
    label: str
    published: Published
    measured: Value
    failed_episodes: Sequence[FailedEpisode] = ()
    unit: str = ""  # what a rate counts, as a plural noun

    @property
    def texts(self) -> tuple[str, str]:
        """The published value and the measured one."""
        published = self.published or ""
        if isinstance(published, Rate):
            published = published.count_text
        return published if isinstance(published, str) else format_value(published), format_value(self.measured)


@dataclass(frozen=True)
class StudyReport:
    """What a study found. Apart from `store`, the field names are keys of `--json`."""

    name: str
    question: str
    verdict: str
    size: str
    store: ResultStore
    cpu_seconds: float = math.nan
    rows: Sequence[StudyRow] = ()
    criteria: Sequence[CriterionResult] = ()
    asides: Sequence[CriterionResult] = ()
    curves: Mapping[str, Mapping[float, float]] = field(default_factory=dict)
    axes: tuple[str, str] = ("", "")
    notes: Sequence[str] = ()
    is_finding: bool = False  # it tests a published finding, and not a question or target of ours
