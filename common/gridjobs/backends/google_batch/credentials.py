"""Signing in to Google. All of this blocks, so it runs in a thread."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import google.auth
from google.auth import exceptions, impersonated_credentials
from google.auth.transport.requests import Request
from google.oauth2 import credentials as user_credentials, service_account

from gridjobs.backends.google_batch.settings import GoogleBatchSettings
from gridjobs.model.errors import AuthError, InvalidSettings, Unavailable

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
# Other kinds of key can name programs to run and files to read, which a stored connection must not decide.
_READERS: dict[str, Any] = {
    "service_account": service_account.Credentials.from_service_account_info,
    "authorized_user": user_credentials.Credentials.from_authorized_user_info,
}


def _key(settings: GoogleBatchSettings) -> bytes | None:
    if settings.credentials:
        return settings.credentials.get_secret_value().encode()
    try:
        return Path(settings.credentials_file).expanduser().read_bytes() if settings.credentials_file else None
    except OSError as error:
        raise InvalidSettings(f"Cannot read credentials_file: {error.strerror}") from None


def load(settings: GoogleBatchSettings) -> Any:
    """Return the credentials that the settings name, or else Google's default ones."""
    if (key := _key(settings)) is not None:
        try:
            info = json.loads(key)
            credentials = _READERS[info["type"]](info, scopes=_SCOPES)
        except (ValueError, KeyError, TypeError):
            raise InvalidSettings(
                "The credentials are not the JSON key of a service account or a user; "
                "for other kinds, set GOOGLE_APPLICATION_CREDENTIALS"
            ) from None
    else:
        try:
            credentials, _ = google.auth.default(scopes=_SCOPES)
        except exceptions.DefaultCredentialsError as error:
            raise AuthError(f"{error} Run `gcloud auth application-default login`, or set credentials.") from None
    if settings.impersonation_chain:
        *delegates, target = (account.strip() for account in settings.impersonation_chain.split(","))
        impersonate: Any = impersonated_credentials.Credentials
        credentials = impersonate(credentials, target, _SCOPES, delegates=delegates)
    return credentials


def sign_in(settings: GoogleBatchSettings) -> Any:
    """Return credentials that have been tried: within a gRPC call, a refusal would look like an outage."""
    if settings.insecure:
        return None
    credentials = load(settings)
    try:
        credentials.refresh(Request())
    except exceptions.GoogleAuthError as error:
        if isinstance(error, exceptions.TransportError) or error.retryable:
            raise Unavailable(f"Cannot sign in to Google just now: {error}") from None
        raise AuthError(f"Google refused the credentials: {error.args[0]}") from None
    return credentials
