"""Checked downloads into the cache."""

import logging
import os
import shutil
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import pooch
import requests
from requests.adapters import HTTPAdapter
from rich.progress import DownloadColumn
from urllib3.exceptions import MaxRetryError
from urllib3.util import Retry

from fedrobust._util.errors import first_line
from fedrobust._util.terminal import progress_bar
from fedrobust.errors import FedrobustError

SECONDS_TO_ANSWER = 6.0
SECONDS_TO_START = 180.0
SECONDS_OF_SILENCE = 60.0
SECONDS_OF_BACKOFF = 0.5
RETRIES = 4
BUSY = (408, 429, 500, 502, 503, 504)


class UnreachableError(FedrobustError):
    """The data host did not start sending the file."""


class _BoundedRetry(Retry):
    """Gives up at once on a host that asks for a long wait."""

    def increment(self, *args: Any, **kwargs: Any) -> Any:
        response = kwargs.get("response")
        if response is not None and (self.get_retry_after(response) or 0) > SECONDS_OF_SILENCE:
            raise MaxRetryError(kwargs["_pool"], response.url)
        return super().increment(*args, **kwargs)


def cache_folder() -> Path:
    return Path(os.environ.get("FEDROBUST_CACHE") or pooch.os_cache("fedrobust"))


def download(url: str, sha256: str, name: str, *, patient: bool = True) -> Path:
    """Return the cached file, fetching it first if it is missing or damaged.

    Unless `patient`, the host has only a few seconds to show that it is there.
    """

    def fetch(url: str, target: str, _: object) -> None:
        if urlsplit(url).scheme == "file":
            _copy(url, target)
            return
        if not patient:
            _require_an_answer(url)
        _fetch(url, target)

    pooch.get_logger().setLevel(logging.WARNING)
    try:
        return Path(pooch.retrieve(url, sha256, name, cache_folder(), downloader=fetch))
    except requests.RequestException as error:
        raise FedrobustError(f"the download of {url} broke off; run again to retry") from error
    except ValueError as error:
        raise FedrobustError(f"{url} has the wrong checksum: {first_line(error)}") from error


def _copy(url: str, target: str) -> None:
    try:
        shutil.copyfile(url2pathname(urlsplit(url).path), target)
    except OSError as error:
        raise UnreachableError(f"cannot copy {url} ({first_line(error)})") from error


def _require_an_answer(url: str) -> None:
    """Any answer shows that this machine is online, even "busy" or a redirect."""
    retry = Retry(2, backoff_factor=SECONDS_OF_BACKOFF, respect_retry_after_header=False)
    _get(url, retry, SECONDS_TO_ANSWER, follow_redirects=False).close()


def _fetch(url: str, target: str) -> None:
    retry = _BoundedRetry(
        RETRIES, status_forcelist=BUSY, backoff_factor=SECONDS_OF_BACKOFF, raise_on_status=False
    )
    # Retry covers a request up to the response's headers, and this loop covers the body.
    for attempt in range(RETRIES + 1):
        with _get(url, retry, SECONDS_TO_START, follow_redirects=True) as response:
            if not response.ok:
                raise UnreachableError(f"cannot download {url} (HTTP {response.status_code})")
            try:
                _save(response, target)
                return
            except requests.RequestException:
                if attempt == RETRIES:
                    raise


def _save(response: requests.Response, target: str) -> None:
    with Path(target).open("wb") as file, progress_bar(DownloadColumn()) as bar:
        size = int(response.headers.get("content-length", 0)) or None
        task = bar.add_task("Downloading", total=size)
        for chunk in response.iter_content(1 << 16):
            bar.advance(task, file.write(chunk))


def _get(url: str, retry: Retry, seconds: float, follow_redirects: bool) -> requests.Response:
    # In a thread, because the timeout of requests covers neither the name look-up nor the sum
    # over a host's many addresses.
    answer: Future[requests.Response] = Future()

    def ask() -> None:
        with requests.Session() as session:
            for scheme in ("http://", "https://"):
                session.mount(scheme, HTTPAdapter(max_retries=retry))
            try:
                response = session.get(
                    url, stream=True, timeout=SECONDS_OF_SILENCE, allow_redirects=follow_redirects
                )
                answer.set_result(response)
            except (OSError, ValueError) as error:
                answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return answer.result(seconds)
    except (OSError, ValueError) as error:  # time-outs, and the errors of requests
        raise UnreachableError(f"cannot reach {url} ({type(error).__name__})") from error
