"""The environment variables that keep libraries quiet, and their caches in scratch."""

import os

# With no network, a tracker would raise or wait. With one, it would log a run that never was.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
_CACHES = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}


def quiet_environment(caches: str, relay_port: int | None) -> dict[str, str]:
    """The variables to set before any library is imported. `caches` is a folder in scratch."""
    variables = _TRACKERS_OFF | {name: f"{caches}/{folder}" for name, folder in _CACHES.items()}
    if "://" in os.environ.get("MLFLOW_TRACKING_URI", ""):
        variables["MLFLOW_TRACKING_URI"] = f"sqlite:///{caches}/mlflow.db"
    if relay_port is not None:
        unproxied = ",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")]))
        variables |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{relay_port}",
            "no_proxy": unproxied,
            "NO_PROXY": unproxied,
            # These would fetch from the hub's storage hosts, past the relay.
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_ENABLE_HF_TRANSFER": "0",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
    return variables


def likely_written() -> list[str]:
    """The real paths of the folders that a script is most likely to write in."""
    named = ("HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "TORCH_HOME", "XDG_CACHE_HOME")
    folders = [os.getcwd(), "~", *filter(None, map(os.environ.get, named))]
    return [
        path for path in (os.path.realpath(os.path.expanduser(folder)) for folder in folders) if os.path.isdir(path)
    ]
