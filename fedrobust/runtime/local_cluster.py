"""A private Ray cluster: on loopback, behind a token, and silent to the outside."""

import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import ray
from ray._common.utils import get_default_system_temp_dir
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader, Config

QUIET_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Even when disabled, Ray may post once. No request can be made to this address.
    "RAY_USAGE_STATS_REPORT_URL": "disabled:",
    # Despite its name, this keeps every listener on loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# Larger messages take a detour through the object store.
LARGEST_DIRECT_MESSAGE = 8 << 20
# A socket's path holds 103 bytes on macOS and 107 on Linux, and Ray's part takes up to 70.
LONGEST_TEMPORARY_FOLDER = 33


@contextmanager
def offline_home() -> Iterator[str]:
    """Yield a HOME whose stub file stops Ray from asking the cloud metadata address where it is."""
    with TemporaryDirectory(prefix="fedrobust-") as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield home


def home_variables(home: str) -> dict[str, str]:
    """Return the environment that moves `~`. Windows ignores HOME."""
    return {"HOME": home, "USERPROFILE": home}


@contextmanager
def _short_temporary_folder() -> Iterator[str]:
    """Yield Ray's temporary folder, through a link if its path is too long for a socket."""
    folder = Path(get_default_system_temp_dir()).absolute()
    if os.name == "nt" or len(os.fsencode(folder)) <= LONGEST_TEMPORARY_FOLDER:
        yield str(folder)
        return
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix="fedrobust-", dir="/tmp") as short:
        link = Path(short, "tmp")
        link.symlink_to(folder)
        yield str(link)


@contextmanager
def local_cluster(cpus: int, gpus: int) -> Iterator[None]:
    """Run Ray for the length of the block, and leave this process's settings as they were."""
    # Without a token, anyone logged in to this machine could run code through Ray's ports.
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with ExitStack() as stack:
        stack.callback(_reload_ray_settings)
        stack.enter_context(temporary_environment(QUIET_ENVIRONMENT | token))
        # Ray read these two when it was imported.
        stack.enter_context(
            patch.multiple(
                ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
            )
        )
        _reload_ray_settings()
        for_children = {
            **home_variables(stack.enter_context(offline_home())),
            "RAY_TMPDIR": stack.enter_context(_short_temporary_folder()),
            # Workers must import whatever this process can, such as the module of a user's model.
            "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path),
            # At Ray's default of 15, any other busy process slows a run several times over.
            "RAY_worker_niceness": "0",
            "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
            # Or glibc returns each step's activations to the system, and the next faults them in.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
        }
        stack.callback(ray.shutdown)
        on_terminate = signal.getsignal(signal.SIGTERM)
        with temporary_environment(for_children):
            ray.init(
                address="local",
                num_cpus=cpus,
                num_gpus=gpus,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _system_config={
                    "max_direct_call_object_size": LARGEST_DIRECT_MESSAGE,
                    "task_rpc_inlined_bytes_limit": LARGEST_DIRECT_MESSAGE,
                },
            )
        if callable(on_terminate) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray replaced the caller's handler
        yield


@contextmanager
def temporary_environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


def _reload_ray_settings() -> None:
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
