"""Where a checkpoint's tensors go when it is loaded, and how large they are."""

from unittest import mock

import pytest
import torch
from checking import MIB, assumes

START = """\
import copy, io, pickle
import torch
from torch import nn

model = nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""
TRAIN = """
for _ in range(3):
    kept = torch.empty(256 << 20, dtype=torch.uint8, device="cuda")
    model(torch.zeros(2, 4).cuda()).sum().backward()
    optimizer.step()
    del kept
"""
CUBLAS_AND_STEP = 256 + 16 + (torch.__version__ < (2, 12))  # until then cuBLASLt has a workspace of its own


@pytest.fixture
def held(check_script):
    """The MiB that some code leaves on the card for the training that follows."""

    def check(code):
        result = check_script(code + TRAIN, start=START)
        assert result.verdict == "fits", result.reason
        return result.peak_allocated_bytes // MIB - CUBLAS_AND_STEP

    return check


def write_as_a_gpu_would(path, **options):
    """Two names for 8 MiB of weights, a row of another 4 MiB, and a number."""
    weights = torch.zeros(2 * MIB)
    saved = {"a": weights, "tied": weights.detach(), "row": torch.zeros(1024, 1024)[3], "size": torch.tensor(16 * MIB)}
    with mock.patch.object(torch.serialization, "location_tag", lambda storage: "cuda:0"):
        torch.save(saved, path, **options)


@pytest.mark.parametrize(
    ("map_location", "mib"),
    [
        ("None", 12),
        ("'cpu'", 0),
        ("torch.device('cuda')", 12),
        ("{'cuda:0': 'cpu'}", 0),
        ("{'cuda:1': 'cpu'}", 12),
        ("lambda storage, tag: storage", 0),
        ("lambda storage, tag: storage.cuda(0)", 12),
    ],
)
def test_a_checkpoint_that_a_gpu_wrote_goes_where_pytorch_puts_it(held, tmp_path, map_location, mib):
    write_as_a_gpu_would(tmp_path / "last.pt")
    assert held(f"saved = torch.load('last.pt', map_location={map_location})") == mib


@pytest.mark.parametrize("zipped", [True, False])
def test_small_tensors_keep_their_values_on_the_card(held, tmp_path, zipped):
    write_as_a_gpu_would(tmp_path / "last.pt", _use_new_zipfile_serialization=zipped)
    code = "size = torch.load(open('last.pt', 'rb'))['size']\nassert size.is_cuda\n"
    assert held(code + "buffer = torch.empty(int(size), dtype=torch.uint8, device='cuda')") == 16


@pytest.mark.parametrize(
    ("code", "mib"),
    [
        ("torch.save([big, big[:5]], 'own.pt'); again = torch.load('own.pt')", 32),
        ("torch.save(big[:5], 'own.pt'); again = torch.load('own.pt')", 32),
        ("torch.save(big, 'own.pt'); torch.load('own.pt')", 0),
        ("torch.save(big.cpu(), 'own.pt'); again = torch.load('own.pt')", 0),
        ("torch.save(big, 'own.pt'); again = torch.load('own.pt', map_location='cpu').cuda()", 32),
        ("torch.save(big.to(torch.float8_e4m3fn), 'own.pt'); again = torch.load('own.pt')", 8),
        ("again = pickle.loads(pickle.dumps(big))", 32),
        ("again = copy.copy(big)", 0),
        ("import safetensors.torch as st; st.save_file({'w': big}, 'own'); again = st.load_file('own', 'cuda')", 32),
        ("import safetensors.torch as st; st.save_file({'w': big}, 'own'); again = st.load_file('own')", 0),
    ],
)
def test_what_the_script_saved_has_its_true_size(held, code, mib):
    assert held(f"big = torch.empty(8 << 20, device='cuda')\n{code}") == 32 + mib


def test_a_missing_checkpoint_on_the_card_is_as_large_as_its_model(check_script):
    code = "big = nn.Linear(4096, 2048, bias=False)\nsaved = torch.load('gone.pt', map_location='cuda')\n"
    result = check_script(code + "big.load_state_dict(saved['model'])" + TRAIN, start=START)
    assert result.peak_allocated_bytes // MIB - CUBLAS_AND_STEP == 32
    assert assumes(result, "gone.pt is not here")


def test_a_script_that_starts_afresh_without_its_checkpoint_does_so(check_script):
    code = """
    try:
        first = torch.load("gone.pt")["epoch"]
    except FileNotFoundError:
        first = 0
    for epoch in range(first, 5):
        train(torch.zeros(32, 64))
    """
    result = check_script(code)
    assert (result.verdict, result.run.steps) == ("fits", 5)


def test_a_script_whose_default_device_is_the_card_can_save(check_script):
    code = """
    torch.set_default_device("cuda")
    for step in range(5):
        train(torch.zeros(32, 64))
        torch.save({"model": model.state_dict(), "count": torch.arange(4).tolist()}, "last.pt")
    """
    assert check_script(code).verdict == "fits"


def test_a_missing_checkpoint_on_the_card_counts_though_its_keys_are_renamed(check_script):
    code = """
        large = nn.Linear(8192, 8192).cuda()
        saved = torch.load("absent.pt", map_location="cuda")
        large.load_state_dict({})
        train(torch.zeros(8, 64))
    """
    renamed = check_script(code.format("{key.removeprefix('module.'): each for key, each in saved.items()}"))
    assert renamed.peak_allocated_bytes == check_script(code.format("saved")).peak_allocated_bytes > 2 * 4 * 8192**2
