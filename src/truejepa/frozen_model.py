"""The base of every spec, setting and stored record."""

from pydantic import BaseModel, ConfigDict, ValidationError


class FrozenModel(BaseModel):
    """Plain, validated and immutable data."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def format_validation_error(error: ValidationError) -> str:
    """The first few of pydantic's findings, on one line."""
    results = []
    for finding in error.errors()[:3]:
        place = ".".join(map(str, finding["loc"]))
        message = finding["msg"].removeprefix("Value error, ")
        results.append(f"{place}: {message}" if place else message)
    return "; ".join(results)
