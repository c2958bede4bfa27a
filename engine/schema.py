"""The base class of all settings and stored records: immutable, with no unknown keys, and with one-line errors."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from engine.errors import InputError, make_unknown_name_error

DEFAULT_IMAGE_SIZE = 32  # side of an observation, in pixels
DEVICE_PATTERN = r"^(auto|cpu|cuda(:\d{1,3})?)$"


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


IntField = Annotated[int, BeforeValidator(_reject_bool)]
FloatField = Annotated[float, BeforeValidator(_reject_bool)]
Seed = Annotated[IntField, Field(ge=0, lt=2**63)]


class Schema(BaseModel):
    """A frozen pydantic model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any], source: object = "") -> Self:
        """Validate user input, in which `None` means omitted. Raises an `InputError` that names `source`, if given."""
        try:
            return cls.model_validate(_drop_none(values))
        except ValidationError as error:
            message = _format_validation_error(cls, error)
            raise InputError(f"{source}: {message}" if source else message) from None

    def copy_with(self, **values: Any) -> Self:
        """Return a validated copy with `values` replaced. A value of `None` leaves its field unchanged."""
        return self.parse(self.model_dump() | _drop_none(values))


def parse_stored_json[Stored: Schema](schema: type[Stored], text: bytes, path: Path, kind: str) -> Stored:
    """Validate the JSON `text` of the file at `path`, which errors describe as `kind`.

    A `format` newer than the schema's is refused. Keys outside the schema are derived summaries, and are ignored.
    """
    supported_format = schema.model_fields["format"].default
    try:
        values = json.loads(text)
        is_newer = values["format"] > supported_format
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{path} is cut off or is not {kind}") from None
    if is_newer:
        raise InputError(
            f"{path} has format {values['format']}, newer than this release's {supported_format}: upgrade the lab"
        )
    return schema.parse({key: values.get(key) for key in schema.model_fields}, path)


def _drop_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _format_validation_error(schema: type[BaseModel], error: ValidationError) -> str:
    # A misspelled key is reported as both unknown and missing. The unknown key is the cause.
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    location = details["loc"]
    key_path = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    match details["type"]:
        case "extra_forbidden":
            return str(make_unknown_name_error("key", str(location[-1]), _list_keys(schema, location[:-1])))
        case "missing":
            return f"{key_path} is missing"
        case "value_error":
            return f"{key_path}: {details['ctx']['error']}".removeprefix(": ")
        case _:
            return f"{key_path}: {details['msg'][0].lower()}{details['msg'][1:]} (got {details['input']!r:.60})"


def _list_keys(schema: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    """The valid keys of the model nested at `location` within `schema`."""
    for part in location:
        if isinstance(part, str):
            annotation = schema.model_fields[part].annotation
            schema = next(
                candidate
                for candidate in (annotation, *get_args(annotation))
                if isinstance(candidate, type) and issubclass(candidate, BaseModel)
            )
    return list(schema.model_fields)
