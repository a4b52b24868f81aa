"""A URL and its `storage_options`, which pickle without their credentials."""

import secrets
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from batchwright._engine.core.urls import is_url, without_secrets

# Options that say where a store lies or how to reach it. Any other one may be a credential.
_HARMLESS = {
    *("anon", "profile", "region_name", "requester_pays", "use_ssl", "verify", "signature_version", "addressing_style"),
    *("account_name", "endpoint", "endpoint_url", "host", "port", "project", "trust_env"),
}
_NESTED = ("client_kwargs", "config_kwargs", "s3")

_alive: WeakValueDictionary[str, "Address"] = WeakValueDictionary()


class Address:
    """In this process and its forks, a pickle finds the credentials again for as long as the original lives.

    Elsewhere it has only those of the environment, and `lost_credentials` says whether there were others.
    """

    def __init__(self, url: str, storage_options: Mapping[str, Any], lost_credentials: bool = False) -> None:
        self.url, self.storage_options, self.lost_credentials = url, dict(storage_options), lost_credentials
        self._name = secrets.token_hex(8)
        _alive[self._name] = self

    def __repr__(self) -> str:
        return without_secrets(self.url)

    def __reduce__(self) -> tuple[Any, ...]:
        url, options = without_secrets(self.url), _harmless(self.storage_options)
        is_lost = self.lost_credentials or (url, options) != (self.url, self.storage_options)
        return _restore, (self._name, url, options, is_lost)


def _restore(name: str, url: str, storage_options: Mapping[str, Any], lost_credentials: bool) -> Address:
    return _alive.get(name) or Address(url, storage_options, lost_credentials)


def _harmless(options: Mapping[str, Any]) -> dict[str, Any]:
    kept: dict[str, Any] = {}
    for name, value in options.items():
        if name in _NESTED and isinstance(value, Mapping):
            kept[name] = _harmless(value)
        elif name in _HARMLESS or (name, value) == ("token", "anon"):
            kept[name] = without_secrets(value) if isinstance(value, str) and is_url(value) else value
    return kept
