"""huggingface_hub, from which a library may fetch weights by name."""

import os
from typing import Any

from oomcheck.guard.network.hub import is_weights
from oomcheck.patching import wrap_on_import


def _download(original: Any, repo_id: str, filename: str, **options: Any) -> Any:
    """Wraps `hf_hub_download`, so that no weights are fetched.

    Weights that are not in the cache become a missing file, which the loaders take to hold weights.
    """
    if options.get("repo_type") in (None, "model") and is_weights(filename):
        try:
            return original(repo_id, filename, **{**options, "local_files_only": True, "force_download": False})
        except FileNotFoundError:
            return os.path.join(options.get("local_dir") or repo_id, options.get("subfolder") or "", filename)
    return original(repo_id, filename, **options)


def skip_weights() -> None:
    wrap_on_import("huggingface_hub.file_download", "hf_hub_download", _download)
