"""Google's clients for one connection: one attempt at each call, with our errors and raw protobuf replies."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import grpc  # type: ignore[import-untyped]
from google.api_core import exceptions
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.cloud import batch_v1
from google.cloud.batch_v1.services.batch_service.transports import BatchServiceGrpcAsyncIOTransport
from google.cloud.logging_v2.services.logging_service_v2 import LoggingServiceV2AsyncClient
from google.cloud.logging_v2.services.logging_service_v2.transports import LoggingServiceV2GrpcAsyncIOTransport
from google.protobuf import json_format

from gridjobs.backends.google_batch.credentials import sign_in
from gridjobs.backends.google_batch.names import JOB_ID
from gridjobs.backends.google_batch.settings import GoogleBatchSettings
from gridjobs.model.errors import AuthError, GridError, InvalidSettings, JobNotFound, Rejected, Unavailable

PAGE_SIZE = 1000
# A page's token holds its size, and this is the only one that is known to go with it.
_TASKS_PAGE_SIZE = 500
log = logging.getLogger(__name__)
# A page of whole jobs passes gRPC's 4 MiB, and its own pause between reconnects grows to two minutes.
_CHANNEL = [("grpc.max_receive_message_length", -1), ("grpc.max_reconnect_backoff_ms", 5000)]
_PASSING = (exceptions.ServerError, exceptions.Aborted, exceptions.Cancelled)
# gRPC's words, under UNAVAILABLE, when a token could not be renewed.
_NO_TOKEN = "Getting metadata from plugin failed"


class IdTaken(Rejected):
    """A job with this id exists."""


@contextlib.contextmanager
def _translated(
    what: str, *, denied: type[GridError] = Rejected, refused: type[GridError] = AuthError
) -> Iterator[None]:
    """`denied` is for a missing permission, `refused` for a sign-in. An `AuthError` rests the polls too."""
    try:
        yield
    except exceptions.GoogleAPICallError as error:
        status = error.grpc_status_code.name if error.grpc_status_code else error.code
        message = f"Google answered {status} to {what}: {error.message}"
        if isinstance(error, exceptions.TooManyRequests):
            raise Unavailable(message) from None
        if isinstance(error, _PASSING):
            if "CERTIFICATE_VERIFY_FAILED" in message:
                raise InvalidSettings(f"The endpoint's certificate is not trusted: {error.message}") from None
            raise Unavailable(message, maybe_done=what == "create_job") from None
        kinds: dict[type[Exception], type[GridError]] = {
            exceptions.Unauthorized: refused,
            exceptions.Forbidden: denied,
            exceptions.NotFound: JobNotFound,
            exceptions.Conflict: IdTaken,
        }
        raise next((ours for theirs, ours in kinds.items() if isinstance(error, theirs)), Rejected)(message) from None


class Client:
    def __init__(self, settings: GoogleBatchSettings) -> None:
        self._settings = settings
        self._parent = f"projects/{settings.project}/locations/{settings.region}"
        self._once: dict[str, Any] = {"retry": None, "timeout": settings.request_timeout}
        self._opening = asyncio.Lock()
        self._credentials: Any = None
        self._channels: list[Any] = []
        self._clients: tuple[Any, Any] | None = None

    async def _open(self) -> tuple[Any, Any]:
        async with self._opening:
            if self._clients is None:
                settings = self._settings
                self._credentials = await asyncio.to_thread(sign_in, settings)
                # The last sign-in's two channels may still carry calls.
                while len(self._channels) > 2:
                    await self._channels.pop(0).close()
                batch = self._transport(BatchServiceGrpcAsyncIOTransport, settings.endpoint)
                logs = self._transport(LoggingServiceV2GrpcAsyncIOTransport, settings.logging_endpoint)
                self._clients = (
                    batch_v1.BatchServiceAsyncClient(transport=batch),
                    LoggingServiceV2AsyncClient(transport=logs),
                )
            return self._clients

    def _transport(self, kind: Any, endpoint: str | None) -> Any:
        if self._settings.insecure:
            channel = grpc.aio.insecure_channel(endpoint or self._settings.endpoint, _CHANNEL)
        else:
            # Plain TLS: the library's default is Compute Engine's own kind of channel, which neither service needs.
            host, tls = endpoint or kind.DEFAULT_HOST, grpc.ssl_channel_credentials()
            channel = kind.create_channel(host, self._credentials, ssl_credentials=tls, options=_CHANNEL)
        self._channels.append(channel)
        return kind(channel=channel)

    async def _batch(self, method: str, **request: Any) -> Any:
        clients = await self._open()
        with _translated(method, denied=AuthError if method in ("get_job", "list_jobs") else Rejected):
            try:
                return await getattr(clients[0], method)(request=request, **self._once)
            except exceptions.GoogleAPICallError as error:
                # Signing in afresh tells a refusal from an outage, and picks up a key that has been replaced.
                if self._clients is clients and (isinstance(error, exceptions.Unauthorized) or _NO_TOKEN in str(error)):
                    self._clients = None
                raise

    def _name(self, job_id: str) -> str:
        return f"{self._parent}/jobs/{job_id}"

    async def create(self, job_id: str, document: dict[str, Any]) -> Any:
        job = batch_v1.Job.wrap(json_format.ParseDict(document, batch_v1.Job.pb()()))
        # The id is what keeps a job single. A request id that stayed the same would also hold after a delete.
        request = {"parent": self._parent, "job_id": job_id, "job": job, "request_id": str(uuid.uuid4())}
        try:
            return batch_v1.Job.pb(await self._batch("create_job", **request))
        except JobNotFound as error:
            raise Rejected(str(error)) from None

    async def get(self, job_id: str) -> Any:
        """Return a job, or None. Google would refuse an id that no job can have, and so fail everyone's poll."""
        if not JOB_ID.fullmatch(job_id):
            return None
        with contextlib.suppress(JobNotFound):
            return batch_v1.Job.pb(await self._batch("get_job", name=self._name(job_id)))
        return None

    async def cancel(self, job_id: str) -> None:
        await self._batch("cancel_job", name=self._name(job_id))

    async def delete(self, job_id: str) -> None:
        await self._batch("delete_job", name=self._name(job_id))

    async def _pages(self, method: str, **request: Any) -> AsyncIterator[Any]:
        # The library's own pager would retry by itself.
        token = ""
        while True:
            page = await self._batch(method, **request, page_token=token)
            if page.unreachable:
                raise Unavailable(f"Google cannot reach {', '.join(page.unreachable)} just now")
            yield page
            if not (token := page.next_page_token):
                return

    async def jobs(self, *conditions: str, page_size: int = PAGE_SIZE) -> AsyncIterator[list[Any]]:
        """Yield pages of the jobs that meet all the conditions, newest first."""
        request = {"filter": " AND ".join(filter(None, conditions)), "order_by": "create_time desc"}
        async for page in self._pages("list_jobs", parent=self._parent, page_size=page_size, **request):
            yield [batch_v1.Job.pb(job) for job in page.jobs]

    async def tasks(self, job_id: str) -> dict[int, Any]:
        """Return the status of a job's tasks by index. Google may know none for minutes, or a role not show them."""
        pages = self._pages("list_tasks", parent=f"{self._name(job_id)}/taskGroups/group0", page_size=_TASKS_PAGE_SIZE)
        try:
            tasks = [batch_v1.Task.pb(task) async for page in pages for task in page.tasks]
        except JobNotFound:
            return {}
        except Rejected as error:
            log.warning("The tasks of job %s cannot be listed: %s", job_id, error)
            return {}
        return {int(task.name.rpartition("/")[2]): task.status for task in tasks}

    async def log_page(self, condition: str, *, newest_first: bool, token: str) -> tuple[list[Any], str]:
        """Return one page of the project's log entries, and the token of the next."""
        _, logs = await self._open()
        request = {
            "resource_names": [f"projects/{self._settings.project}"],
            "filter": condition,
            "order_by": "timestamp desc" if newest_first else "timestamp asc",
            "page_size": PAGE_SIZE,
            "page_token": token,
        }
        with _translated("list_log_entries", refused=Rejected):
            page = await logs.list_log_entries(request=request, **self._once)
        return [type(entry).pb(entry) for entry in page.entries], page.next_page_token

    async def ensure_bucket(self, name: str) -> None:
        def ensure(client: Any) -> None:
            if client.lookup_bucket(name, **self._once) is None:
                client.create_bucket(name, location=self._settings.region, **self._once)

        await self._with_storage(f"creating the bucket {name}", ensure)

    async def upload(self, url: str, data: bytes) -> None:
        """Store what its URL names by content."""
        bucket, _, name = url.removeprefix("gs://").partition("/")

        def upload(client: Any) -> None:
            if not (blob := client.bucket(bucket).blob(name)).exists(**self._once):
                blob.upload_from_string(data, "application/gzip", **self._once)

        await self._with_storage(f"sending the code to gs://{bucket}", upload)

    async def _with_storage(self, doing: str, work: Callable[[Any], None]) -> None:
        await self._open()
        try:
            with _translated(doing):
                await asyncio.to_thread(self._use_storage, work)
        except (OSError, GoogleAuthError) as error:
            raise Unavailable(f"Cannot reach Cloud Storage: {error}") from None

    def _use_storage(self, work: Callable[[Any], None]) -> None:
        from google.cloud import storage  # type: ignore[attr-defined]

        settings, credentials = self._settings, self._credentials
        endpoint = settings.storage_endpoint and f"https://{settings.storage_endpoint}"
        if settings.insecure:
            endpoint = f"http://{settings.storage_endpoint or settings.endpoint}"
            credentials = AnonymousCredentials()  # type: ignore[no-untyped-call]
        client = storage.Client(settings.project, credentials, client_options={"api_endpoint": endpoint})
        with contextlib.closing(client), contextlib.suppress(exceptions.Conflict):
            work(client)

    async def aclose(self) -> None:
        channels, self._channels, self._clients = self._channels, [], None
        for channel in channels:
            await channel.close()
