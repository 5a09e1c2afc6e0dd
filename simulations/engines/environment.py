"""The environment of a simulation's processes: private, and with nothing that calls out."""

import json
import os
import site
import sysconfig
import tempfile
from pathlib import Path

_RAY_USAGE = "RAY_USAGE_STATS_ENABLED"
QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    _RAY_USAGE: "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes 127.0.0.1 as its address.
}
_FAST = {
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.5",
    "PYTHONUNBUFFERED": "1",
    # Ray's record of every call grows with the run, and only its dashboard reads it.
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_timeline": "0",
}
_RAY_BOOTSTRAP = "ray_bootstrap_config.yaml"
_LOOPBACK = "localhost,127.0.0.1,::1"
# Ray's sockets lie deep in a scratch folder, and a socket's path has about 100 characters.
_LONGEST_TEMP_PATH = 16


def short_temporary_folder() -> Path:
    """Make a private folder whose path is short enough to hold sockets."""
    temp = tempfile.gettempdir()
    return Path(tempfile.mkdtemp("", "tw-", temp if len(temp) <= _LONGEST_TEMP_PATH else "/tmp"))


def without_proxy_for_loopback() -> dict[str, str]:
    """Return the variables that keep HTTP and gRPC clients from asking a proxy for this machine."""
    given = {name: os.environ.get(name) for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy")}
    usual = given["no_proxy"] or given["NO_PROXY"]
    listed = {name: value or usual for name, value in given.items()}
    return {
        name: "*" if value == "*" else ",".join(filter(None, [value, _LOOPBACK]))
        for name, value in listed.items()
    }


def private_environment(scratch: Path) -> dict[str, str]:
    """Return the environment for a run whose Flower and Ray files live in `scratch`.

    What the user has set of telemetry, update checks and usage statistics stands.
    """
    from clients.data.cache import cache_folder  # It imports Flower, which must come after `QUIET`.

    home = Path.home()
    defaults = {
        **QUIET,
        **_FAST,
        "KERAS_HOME": str(home / ".keras"),
        "XDG_CACHE_HOME": str(home / ".cache"),
        "PYTHONUSERBASE": site.getuserbase(),
    }
    private = {
        "HOME": str(_mirrored_home(home, scratch / "home")),
        "FLWR_HOME": str(scratch / "flwr"),
        "RAY_TMPDIR": str(scratch),
        "THINWIRE_CACHE": str(cache_folder()),
        # Flower starts its programs by name, and the virtual environment may not be active.
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()]),
    }
    if imports := os.environ.get("PYTHONPATH"):  # The run has another working directory.
        private["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, imports.split(os.pathsep)))
    return defaults | dict(os.environ) | private | without_proxy_for_loopback()


def joining_cluster(environment: dict[str, str], address: str, app: Path) -> dict[str, str]:
    """Return the environment in which Ray joins a cluster, and sends its workers the app."""
    job = {"runtime_env": {"working_dir": str(app)}}
    ours = {"RAY_ADDRESS": address, "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(job)}
    # The cluster's own settings stand, and `auto` looks for it in the usual folder.
    kept = {k: v for k, v in environment.items() if k == _RAY_USAGE or not k.startswith("RAY_")}
    return kept | {k: v for k, v in os.environ.items() if k.startswith("RAY_")} | ours


def _mirrored_home(home: Path, mirror: Path) -> Path:
    """Link to all that is in `home`, and add the one file that Ray looks for.

    Without that file Ray asks the cloud metadata addresses at every start, whatever its settings.
    """
    mirror.mkdir()
    for entry in home.glob("*"):
        if entry.name != _RAY_BOOTSTRAP:
            (mirror / entry.name).symlink_to(entry)
    (mirror / _RAY_BOOTSTRAP).write_text("{}\n")
    return mirror
