"""Joining a Ray cluster whose nodes lack this package, the user's code and the data."""

import json
import logging
import os
import site
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray import cloudpickle

from fedrobust._util.errors import first_line
from fedrobust.errors import InputError
from fedrobust.runtime.local_cluster import temporary_environment

PACKAGE = Path(__file__).parents[1]
SECONDS_TO_ANSWER = 5


@contextmanager
def joined_cluster(address: str) -> Iterator[None]:
    """Connect for the length of the block. The cluster itself keeps running."""
    if ray.is_initialized():
        raise InputError(
            "Ray is already connected, and that session is used: leave out the address"
        )
    if address != "auto":
        _require_listener(address)
    code = {"py_modules": [str(PACKAGE)], "excludes": ["__pycache__"]}
    # Ray refuses a key that both a job and its driver set, unless the driver's may replace it.
    theirs = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")).get("runtime_env", {})
    code = {key: [*(theirs.get(key) or ()), *ours] for key, ours in code.items()}
    try:
        with temporary_environment({"RAY_OVERRIDE_JOB_RUNTIME_ENV": "1"}):
            ray.init(address, runtime_env=code, logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        ray.shutdown()
        raise InputError(
            f"cannot join the Ray cluster at {address}: {first_line(error)}"
        ) from error
    try:
        yield
    finally:
        ray.shutdown()


def _require_listener(address: str) -> None:
    """Ray itself retries a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.port:
            raise ValueError("expected auto, or the HOST:PORT that `ray start --head` prints")
        socket.create_connection((parts.hostname, parts.port), SECONDS_TO_ANSWER).close()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Ray cluster at {address}: {first_line(error)}") from error


@contextmanager
def local_code_by_value() -> Iterator[None]:
    """Send the code of users' own modules along with their objects, not just its name."""
    roots = (sys.prefix, sys.base_prefix, site.getusersitepackages(), str(PACKAGE))
    installed = tuple(os.path.join(root, "") for root in roots)  # noqa: PTH118
    already = cloudpickle.cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            facts = getattr(module, "__dict__", {})
            file = facts.get("__file__") or ""
            own = os.path.isabs(file) and file.endswith(".py") and not file.startswith(installed)  # noqa: PTH117
            if own and facts.get("__name__") == name and name not in already:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield
