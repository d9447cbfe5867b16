"""urllib3, through which libraries ask their servers for news as they start."""

from oomcheck.patching import patch_on_import


def install() -> None:
    # The guard refuses every try alike, so the waits between them, which double each time, would only cost minutes.
    patch_on_import("urllib3.util.retry", "Retry._sleep_backoff", lambda retry: None)
