"""Parameters of a simulated source or env, as the query of a URI."""

from typing import Any, ClassVar, Self
from urllib.parse import parse_qsl, urlencode

from pydantic import ValidationError

from truejepa.errors import ConfigError
from truejepa.frozen_model import FrozenModel, format_validation_error


class UriParams(FrozenModel):
    """Each field of a subclass is a key that its URI may set."""

    address: ClassVar[str]

    @classmethod
    def from_uri(cls, uri: str) -> Self:
        address, _, query = uri.partition("?")
        if not cls.matches_address(address):
            raise _build_unknown_address_error(address, cls)
        values: dict[str, str] = {}
        for key, value in parse_qsl(query, keep_blank_values=True):
            if key in values:
                raise ConfigError(f"Key {key!r} is repeated in {uri}. Give it once.")
            values[key] = value
        fields = cls._parse_fields(address, values)
        if unknown := [key for key in fields if key not in cls.model_fields]:
            raise ConfigError(
                f"Unknown key {unknown[0]!r} in {uri}. Choose from {', '.join(cls.model_fields)}."
            )
        return cls._validate_fields(fields, uri)

    @classmethod
    def matches_address(cls, address: str) -> bool:
        return address == cls.address

    @classmethod
    def _parse_fields(cls, address: str, query: dict[str, str]) -> dict[str, Any]:
        return query

    @classmethod
    def _validate_fields(cls, fields: dict[str, Any], uri: str) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise ConfigError(f"Bad value in {uri}: {format_validation_error(error)}.") from error

    @property
    def uri(self) -> str:
        """The canonical URI, with every key, so that equal parameters give equal text."""
        return f"{self.address}?{urlencode(self.model_dump(exclude_none=True))}"

    @property
    def identity(self) -> str:
        """Everything that determines a source's episodes."""
        return self.uri

    def with_fields(self, **fields: Any) -> Self:
        return self._validate_fields(self.model_dump() | fields, self.uri)

    def with_query(self, query: str) -> Self:
        """A copy whose fields are overridden by `query`, such as `hue=90&turn=30`."""
        address, _, own_query = self.uri.partition("?")
        return self.from_uri(
            f"{address}?{urlencode(dict(parse_qsl(own_query)) | dict(parse_qsl(query, True)))}"
        )


def parse_uri(uri: str, *kinds: type[UriParams]) -> Any:
    """The parameters of whichever kind has the URI's address."""
    address = uri.partition("?")[0]
    for kind in kinds:
        if kind.matches_address(address):
            return kind.from_uri(uri)
    raise _build_unknown_address_error(address, *kinds)


def _build_unknown_address_error(address: str, *kinds: type[UriParams]) -> ConfigError:
    return ConfigError(f"Unknown address {address!r}. Use {' or '.join(kind.address for kind in kinds)}.")
