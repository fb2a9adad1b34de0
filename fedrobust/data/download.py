"""Checked downloads into the cache."""

import logging
import os
import threading
from concurrent.futures import Future
from pathlib import Path

import pooch
import requests
from rich.progress import DownloadColumn

from fedrobust.errors import FedrobustError, first_line
from fedrobust.terminal import progress_bar

SECONDS_TO_ANSWER = 6.0
SECONDS_OF_SILENCE = 60.0


class UnreachableError(FedrobustError):
    """The data host did not start sending the file."""


def cache_folder() -> Path:
    return Path(os.environ.get("FEDROBUST_CACHE") or pooch.os_cache("fedrobust"))


def download(url: str, sha256: str, name: str) -> Path:
    """Return the cached file, fetching it first if it is missing or damaged."""
    pooch.get_logger().setLevel(logging.WARNING)
    try:
        return Path(pooch.retrieve(url, sha256, name, cache_folder(), downloader=_fetch))
    except requests.RequestException as error:
        raise FedrobustError(f"the download of {url} broke off; run again to retry") from error
    except ValueError as error:
        raise FedrobustError(f"{url} has the wrong checksum: {first_line(error)}") from error


def _fetch(url: str, target: str, _: object) -> None:
    with (
        _connect(url) as response,
        Path(target).open("wb") as file,
        progress_bar(DownloadColumn()) as bar,
    ):
        size = int(response.headers.get("content-length", 0)) or None
        task = bar.add_task("Downloading", total=size)
        for chunk in response.iter_content(1 << 16):
            bar.advance(task, file.write(chunk))


def _connect(url: str) -> requests.Response:
    # In a thread, because the timeout of requests covers neither the name look-up nor the sum
    # over a host's many addresses.
    answer: Future[requests.Response] = Future()

    def ask() -> None:
        try:
            answer.set_result(requests.get(url, stream=True, timeout=SECONDS_OF_SILENCE))
        except requests.RequestException as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        response = answer.result(SECONDS_TO_ANSWER)
    except (TimeoutError, requests.RequestException) as error:
        raise UnreachableError(f"cannot reach {url} ({type(error).__name__})") from error
    if not response.ok:
        response.close()
        raise UnreachableError(f"cannot download {url} (HTTP {response.status_code})")
    return response
