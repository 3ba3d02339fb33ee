"""Downloading from the hub: progress, retries, and error messages that name the cause."""

import io
import time
from http.client import responses
from pathlib import Path
from typing import Any

import httpx2
from huggingface_hub import constants, errors, snapshot_download
from huggingface_hub.utils import parse_ratelimit_headers
from tqdm import tqdm

from explorer.core.events import Emit, Progress
from explorer.core.model import ModelSpec
from explorer.errors import DownloadRequiredError, UserError

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_RETRY_DELAYS = (1, 2, 4, 8)  # seconds
_MAX_RETRY_DELAY = 60  # seconds; a longer Retry-After is reported instead of waited for


def create_progress_bar(label: str, emit: Emit, unit: str | None = None) -> type[Any]:
    """Return a tqdm class that reports through `emit`, for the bars that count in `unit`."""

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # otherwise a thread would retain this class, and so the model

        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **kwargs | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if self.total and unit in (None, self.unit):
                emit(Progress(label, self.n, self.total))

    return Bar


def download_snapshot(spec: ModelSpec, emit: Emit, **options: Any) -> Path:
    """Call `snapshot_download` with `options`, and return the snapshot directory."""
    if not spec.may_download:
        raise DownloadRequiredError(f"The model {spec.name} is not on this machine.")
    label, delays = f"downloading {spec.name}", iter(_RETRY_DELAYS)
    progress_bar = create_progress_bar(label, emit, unit="B")
    while True:
        emit(Progress(label))
        try:
            return Path(snapshot_download(spec.name, revision=spec.revision, tqdm_class=progress_bar, **options))
        except Exception as error:  # each transport raises its own types
            response = _find_transient_response(error)
            if response is None or (delay := next(delays, None)) is None:
                raise UserError(describe_error(spec, error)) from error
            delay = max(delay, _get_retry_after(response))
        emit(Progress(f"the hub answered {_format_status(response)}; retrying in {delay} s"))
        time.sleep(delay)


def describe_error(spec: ModelSpec, error: BaseException) -> str:
    name = spec.name
    if http_error := _find_cause(error, errors.HfHubHTTPError):
        return _describe_http_error(spec, http_error)
    if isinstance(error, errors.HFValidationError):
        return _describe_unknown_model(name)
    if _find_cause(error, errors.OfflineModeIsEnabled):
        return (
            f"Files of {name} are not on this machine, and the hub cannot be reached while "
            "HF_HUB_OFFLINE is set. Unset it, or give --model a local folder."
        )
    if cause := _find_cause(error, httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
        return (
            f"Files of {name} are not on this machine, and the hub cannot be reached "
            f"({_summarize_error(cause)}). Check the network, or give --model a local folder."
        )
    reason = _find_cause(error, httpx2.TransportError, errors.FileMetadataError) or error
    if isinstance(reason, OSError) and reason.errno:
        return (
            f"{name} cannot be written to {constants.HF_HUB_CACHE}: {reason.strerror}. "
            "Set HF_HUB_CACHE to a writable directory with enough free space."
        )
    return f"Downloading {name} failed: {_summarize_error(reason)}. Check the network and retry."


def _describe_http_error(spec: ModelSpec, error: errors.HfHubHTTPError) -> str:
    name, response = spec.name, error.response
    status = response.status_code
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{name} is gated. Accept its terms at https://huggingface.co/{name}, "
            "then log in with `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision '{spec.revision}'. Check --revision."
    if isinstance(error, errors.RepositoryNotFoundError) or (status == 404 and _is_revision_lookup(response)):
        return _describe_unknown_model(name)
    if status == 401:
        advice = "Log in again with `hf auth login`, or correct HF_TOKEN."
    elif status == 403:
        advice = "Check that your token may read it, and that no proxy or mirror blocks it."
    elif status in _TRANSIENT_STATUSES:
        seconds = _get_retry_after(response)
        advice = f"Try again in {seconds} s." if seconds else "Try again later."
        if status == 429:
            advice += " The rate limit is higher after `hf auth login`."
    else:
        advice = "Check HF_ENDPOINT, or give --model a local folder."
    detail = f" ({_summarize_error(error.server_message)})" if error.server_message else ""
    return f"The hub answered {_format_status(response)} for {name}{detail}. {advice}"


def _describe_unknown_model(name: str) -> str:
    return (
        f"No model '{name}' was found, as a folder or on the hub. Check the name; "
        "if the model is private, log in with `hf auth login`."
    )


def _find_transient_response(error: BaseException) -> httpx2.Response | None:
    """huggingface_hub retries every request itself, except the one that resolves a revision."""
    if cause := _find_cause(error, errors.HfHubHTTPError):
        response = cause.response
        is_transient = response.status_code in _TRANSIENT_STATUSES and _is_revision_lookup(response)
        if is_transient and _get_retry_after(response) <= _MAX_RETRY_DELAY:
            return response
    return None


def _is_revision_lookup(response: httpx2.Response) -> bool:
    return "/revision/" in response.url.path


def _get_retry_after(response: httpx2.Response) -> int:
    """Return the seconds that the server asks the client to wait, or 0."""
    rate_limit = parse_ratelimit_headers(response.headers)
    if rate_limit and not rate_limit.remaining:
        return rate_limit.reset_in_seconds
    header = response.headers.get("Retry-After", "")
    return int(header) if header.isdecimal() else 0


def _format_status(response: httpx2.Response) -> str:
    return f"{response.status_code} {responses.get(response.status_code, '')}".strip()


def _summarize_error(error: BaseException | str) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def _find_cause(error: BaseException | None, *types: type[BaseException]) -> Any:
    while error is not None and not isinstance(error, types):
        error = error.__cause__
    return error
