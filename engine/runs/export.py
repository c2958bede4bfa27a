"""Tables and loss curves as CSV and as TensorBoard events."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine.errors import InputError
from engine.files import check_path_is_new, write_atomic, write_new
from engine.runs.directory import Run

FORMULA_PREFIXES = ("=", "+", "-", "@")


def export_curves(run: Run, output_path: Path | None, formats: Sequence[str]) -> dict[str, Path]:
    """Write the curves in each of `formats`. Only an earlier export in the run's own directory is ever replaced."""
    rows = run.read_metrics()
    if not rows:
        raise InputError(f"{run.directory} has no curves yet")
    file_names = {"csv": "metrics.csv", "tensorboard": f"events.out.tfevents.{run.config.created.timestamp():.6f}"}
    paths = {name: (output_path or run.directory) / file_names[name] for name in formats}
    if output_path and output_path.suffix == ".csv":
        if "csv" not in formats:
            raise InputError(f"TensorBoard's files go into a directory, and {output_path} is a CSV file")
        paths = {"csv": output_path}
    contents = {name: serialize_csv(rows) if name == "csv" else serialize_tensorboard(run) for name in paths}
    replaceable = {name for name in paths if not output_path and _is_earlier_export(paths[name], contents[name])}
    for name in paths.keys() - replaceable:
        check_path_is_new(paths[name])
    for name, path in paths.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file = write_atomic if name in replaceable else write_new
        write_file(path, contents[name])
    return paths


def _is_earlier_export(path: Path, content: bytes) -> bool:
    """The name of an event file identifies its run. A CSV file must have the same header."""
    if not path.is_file():
        return False
    return path.suffix != ".csv" or path.read_bytes().partition(b"\n")[0] == content.partition(b"\n")[0]


def serialize_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """A CSV file with a column for each key. No cell runs as a formula in a spreadsheet."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(column)) for column in columns] for row in rows)
    return text.getvalue().encode()


def _escape_formula(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(FORMULA_PREFIXES) else value


def serialize_tensorboard(run: Run) -> bytes:
    """An event file with a scalar for each loss term."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter

    start_time = run.config.created.timestamp()
    events = [Event(wall_time=start_time, file_version="brain.Event:2")]
    for row in run.read_metrics():
        event = Event(step=row.pop("step"), wall_time=start_time + row.pop("seconds"))
        for name, value in row.items():
            event.summary.value.add(tag=name, simple_value=math.nan if value is None else value)
        events.append(event)
    with TemporaryDirectory() as directory:
        path = Path(directory, "events")
        writer = RecordWriter(str(path))
        for event in events:
            writer.write(event.SerializeToString())
        writer.close()
        return path.read_bytes()
