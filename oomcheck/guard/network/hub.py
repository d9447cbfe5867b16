"""Fetches from the model hub for the relay: which files may be had, and how redirects are followed."""

import functools
import os
import re
import ssl
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

_CHECKPOINTS = (
    "safetensors|gguf|ggml|ckpt|pth|onnx|onnx_data|msgpack|nemo|distcp|pdparams|tflite|keras|ot|mlmodel|engine"
)
# In a data set's repository these hold data.
_WEIGHTS_OF_MODELS = "bin|pt|h5|npz|pb|pkl|tar|zip"
# What the hub tells of a file comes with its redirect, not with the file: see huggingface_hub's `get_hf_file_metadata`.
_METADATA = ("X-Repo-Commit", "X-Linked-Etag", "X-Linked-Size")
_PASSED_BACK = (
    "Content-Type",
    "Content-Length",
    "Content-Range",
    "Accept-Ranges",
    "ETag",
    "X-Error-Code",
    "X-Error-Message",
    "Retry-After",  # huggingface_hub waits by these after a 429.
    "RateLimit",
    "RateLimit-Policy",
)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_PATIENCE_SECONDS = 60


class WeightsRefusedError(Exception):
    """The request is for a file of weights."""


def is_weights(url: str, *, in_dataset: bool = False) -> bool:
    """Whether a URL names a file of weights, or a numbered part of one."""
    path = unquote(urlsplit(url).path).lower().rstrip("/")
    if re.search(r"(^|/)api/(models|datasets)/", path) and "resolve" not in path:
        return False  # The end of such a path is a repository's name.
    endings = _CHECKPOINTS if in_dataset else f"{_CHECKPOINTS}|{_WEIGHTS_OF_MODELS}"
    return bool(re.search(rf"\.({endings}|data-\d+-of-\d+)([.-](part)?[\d-]+(of[\d-]+)?)?$", path))


def only_reads(path: str) -> bool:
    """Whether a POST to this path changes nothing. `get_paths_info` sends its list of files that way."""
    return bool(re.fullmatch(r"/api/(models|datasets|spaces)/(\w[\w.-]*/){1,2}paths-info/\w[\w.%-]*", path))


def fetch(
    endpoint: str, method: str, path: str, headers: dict[str, str], data: bytes | None = None
) -> tuple[int, dict[str, str], Any]:
    """Asks the hub, and returns the status, the headers to pass back, and the open body."""
    url, metadata = endpoint + path, dict[str, str]()
    for _ in range(_MOST_REDIRECTS):
        if method == "GET" and is_weights(url, in_dataset=path.startswith("/datasets/")):
            raise WeightsRefusedError
        if urlsplit(url)[:2] != urlsplit(endpoint)[:2]:  # The user's token is for the hub alone.
            headers = {name: value for name, value in headers.items() if name != "Authorization"}
        response = _opener().open(urllib.request.Request(url, data, headers, method=method), timeout=_PATIENCE_SECONDS)
        metadata = {name: response.headers[name] for name in _METADATA if name in response.headers} | metadata
        if response.status not in _REDIRECTS or "Location" not in response.headers:
            passed = {name: response.headers[name] for name in _PASSED_BACK if name in response.headers}
            if 'rel="next"' in response.headers.get("Link", ""):
                passed["Link"] = response.headers["Link"]
            return response.status, passed | metadata, response
        response.close()
        url = urljoin(url, response.headers["Location"])
    raise urllib.error.URLError("too many redirects")


@functools.cache
def _opener() -> urllib.request.OpenerDirector:
    """An opener for HTTP alone, which heeds the user's proxy, and neither follows redirects nor raises for a status."""
    context = ssl.create_default_context()
    for variable in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
        if os.path.isfile(bundle := os.environ.get(variable, "")):
            context.load_verify_locations(bundle)
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler(context=context))
    opener.add_handler(urllib.request.UnknownHandler())
    return opener
