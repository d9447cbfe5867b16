import socket

import pytest

from oomcheck.guard.network.hub import is_weights

ASK = """
    import urllib.error, urllib.request

    def ask(path, method="GET", host=os.environ["HF_ENDPOINT"]):
        data = b"post" if method in ("POST", "PUT") else None
        request = urllib.request.Request(host + path, data, {"Authorization": "token"}, method=method)
        try:
            return urllib.request.urlopen(request).read().decode() or "empty"
        except urllib.error.HTTPError as error:
            return error.code
        except OSError:
            return "unreachable"
"""
COMMIT = "a" * 40


def test_no_server_is_reached(worker, other_server):
    with socket.socket(type=socket.SOCK_DGRAM) as datagrams:
        datagrams.bind(("127.0.0.1", 0))
        datagrams.setblocking(False)
        child = f"import urllib.request as u; u.urlopen('{other_server.url}', b'post')"
        script = f"""{ASK}
    import contextlib, socket, subprocess
    print(ask("/", "POST", "{other_server.url}"), subprocess.run([sys.executable, "-c", {child!r}]).returncode)
    with contextlib.suppress(OSError):
        socket.socket(type=socket.SOCK_DGRAM).sendto(b"metric", {datagrams.getsockname()})
    """
        assert worker.run(script) == ["unreachable", "1"]
        with pytest.raises(BlockingIOError):
            datagrams.recv(9)
    assert other_server.requests == []


def test_the_network_can_be_allowed(worker, hub, other_server):
    other_server.pages["/"] = (200, {}, b"hello")
    script = (
        f"{ASK}\n    print(ask('/', host='{other_server.url}'), os.environ['HF_ENDPOINT'], os.environ['WANDB_MODE'])"
    )
    assert worker.run(script, network=True) == ["hello", hub.url, "disabled"]


def test_a_free_port_can_be_found(worker):
    script = "import socket; s = socket.socket(); s.bind(('127.0.0.1', 0)); print(s.getsockname()[1] > 1023)"
    assert worker.run(script) == ["True"]


def test_the_relay_only_reads_and_never_weights(worker, hub):
    hub.pages["/m/resolve/main/model.safetensors"] = (200, {}, b"weights")
    hub.pages["/m/resolve/main/alias"] = (302, {"Location": "model.safetensors"}, b"")
    script = f"""{ASK}
    print(ask("/api/repos/create", "POST"), ask("/m/file", "PUT"), ask("/m/resolve/main/model.safetensors?download=1"))
    print(ask("/m/resolve/main/alias"), ask("/m/resolve/main/model.safetensors", "HEAD"))
    """
    assert worker.run(script) == ["403", "403", "403", "403", "empty"]
    assert [request[:2] for request in hub.requests] == [
        ("GET", "/m/resolve/main/alias"),
        ("HEAD", "/m/resolve/main/model.safetensors"),
    ]


def test_the_relay_passes_on_a_post_that_only_reads_and_how_long_to_wait(main_worker, hub):
    hub.pages["/api/models/a/b/paths-info/main"] = (200, {}, b"[]")
    hub.pages["/busy"] = (429, {"Retry-After": 7, "RateLimit": "api;r=0;t=7"}, b"")
    script = f"""{ASK}
    print(ask("/api/models/a/b/paths-info/main", "POST"), ask("/api/models/a/b/commit/paths-info/main", "POST"))
    try:
        urllib.request.urlopen(os.environ["HF_ENDPOINT"] + "/busy")
    except urllib.error.HTTPError as error:
        print(error.headers["Retry-After"], error.headers["RateLimit"])
    """
    assert main_worker.run(script) == ["[]", "403", "7", "api;r=0;t=7"]


def test_the_relay_follows_redirects_once_for_all_passes_and_keeps_the_token(worker, hub, other_server):
    hub.pages["/m/resolve/main/vocab"] = (302, {"Location": f"{other_server.url}/blob"}, b"")
    other_server.pages["/blob"] = (200, {}, b"x" * 200_000)
    script = f"{ASK}\n    print(len(ask('/m/resolve/main/vocab')))"
    assert worker.run(script, script) == ["200000"] * 2
    assert hub.requests == [("GET", "/m/resolve/main/vocab", "token")]
    assert other_server.requests == [("GET", "/blob", None)]


def test_the_hub_client_fills_a_cold_cache_and_sees_the_users(worker, hub):
    pytest.importorskip("huggingface_hub")
    hub.pages["/a/cold/resolve/main/config.json"] = (307, {"X-Repo-Commit": COMMIT, "Location": "/blob"}, b"")
    hub.pages["/blob"] = (200, {"ETag": '"e1"'}, b"fetched")
    cached = worker.home / f".cache/huggingface/hub/models--a--warm/snapshots/{COMMIT}/config.json"
    cached.parent.mkdir(parents=True)
    cached.write_text("cached")
    script = f"""
        from huggingface_hub import hf_hub_download
        print(open(hf_hub_download("a/cold", "config.json")).read())
        print(open(hf_hub_download("a/warm", "config.json", revision="{COMMIT}")).read())
    """
    assert worker.run(script) == ["fetched", "cached"]


@pytest.mark.parametrize(
    "name", ["model-00001-of-00002.safetensors", "pytorch_model.bin", "a%2Egguf", "x.PT", "m.ckpt.data-00000-of-00001"]
)
def test_weights_are_known(name):
    assert is_weights(f"/a/b/resolve/main/{name}")


@pytest.mark.parametrize("name", ["model.safetensors.index.json", "tokenizer.model", "merges.txt", "modeling.py"])
def test_other_files_are_not_weights(name):
    assert not is_weights(f"/a/b/resolve/main/{name}")
