"""The settings of the HTTP server."""

import ipaddress
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, SecretStr, field_validator, model_validator

from streams.common.addresses import split_address

_MIN_TOKEN_LENGTH = 16
_DEFAULT_HOST = "127.0.0.1"


def is_loopback(host: str) -> bool:
    """Return True if `host` is "localhost" or a loopback IP address. Names are not resolved."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def _validate_token(token: SecretStr) -> SecretStr:
    text = token.get_secret_value()
    is_visible_ascii = all("!" <= character <= "~" for character in text)
    if len(text) < _MIN_TOKEN_LENGTH or not is_visible_ascii:
        raise ValueError(
            f"a token needs {_MIN_TOKEN_LENGTH} or more ASCII characters. Try: openssl rand -hex 24"
        )
    return token


Token = Annotated[SecretStr, AfterValidator(_validate_token)]


class WebSettings(BaseModel):
    """The listen address and the bearer tokens. Field docstrings are the flags' help text."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    http: str | None = None
    """Serve the API and the dashboard here. A bare port is on loopback; any other host needs a token."""
    http_token: Token | None = None
    """Allows reading, writing and erasing."""
    http_read_token: Token | None = None
    """Allows reading."""
    http_metrics_token: Token | None = None
    """Allows only /metrics, which contains no customer data."""

    @property
    def http_tokens(self) -> list[SecretStr]:
        """The tokens that are set."""
        return [token for token in (self.http_token, self.http_read_token, self.http_metrics_token) if token]

    @field_validator("http", mode="before")
    @classmethod
    def _normalize_address(cls, value: object) -> str | None:
        """Convert PORT or HOST:PORT to HOST:PORT."""
        if value is None:
            return None
        host, port = split_address(str(value))
        return f"{host or _DEFAULT_HOST}:{port}"

    @model_validator(mode="after")
    def _validate_tokens_differ(self) -> Self:
        if len(set(self.http_tokens)) < len(self.http_tokens):
            raise ValueError("http_token, http_read_token and http_metrics_token must differ from each other")
        return self
