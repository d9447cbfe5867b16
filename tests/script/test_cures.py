"""A cure is the job's own command with its own settings turned, and it gives what it says when it is followed."""

import shlex
import subprocess
from importlib.util import find_spec

import pytest
from checking import answered

LOOP = """
    for step, x in enumerate(DataLoader(torch.zeros(1, 1024, 64).expand(96, -1, -1), size), 1):
        model(x.cuda()).square().mean().backward()
        if step % accumulate == 0:
            optimizer.step()
            optimizer.zero_grad()
"""
SMALL_CARD = {"name": "t4", "memory": "600MiB", "overhead": "100MiB"}
FLAGS = """
    import argparse
    parser = argparse.ArgumentParser()
    for flag, default in (("--seed", 48), ("--rows", 48), ("--accum", 1)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--name")
    size, accumulate = parser.parse_args().rows, parser.parse_args().accum
"""
SETTINGS = {
    "flags with no telling name": (FLAGS, "python train.py --seed 48 --name 'it'\\''s $a b'", {}),
    "words": (
        "\n    import sys\n    given = dict(word.split('=') for word in sys.argv[1:])"
        "\n    size, accumulate = int(given['data.batch_size']), int(given['accum'])",
        "python train.py data.batch_size=48 accum=1",
        {},
    ),
    "variables": (
        "\n    import os\n    size, accumulate = int(os.environ['BS']), int(os.getenv('GRAD_ACCUM', '1'))",
        "BS=48 python train.py",
        {},
    ),
    "a total": (
        "\n    TOTAL, MICRO_BATCH = 96, 48\n    size, accumulate = MICRO_BATCH, TOTAL // MICRO_BATCH",
        "train.py",
        {},
    ),
    "JSON": (
        "\n    import json\n    size, accumulate = json.load(open('my run.json'))['train'].values()",
        "python train.py",
        {"my run.json": '{\r\n\t"train": {"batch": 48, "accumulate": 1}\r\n}'},
    ),
    "TOML": (
        "\n    names = {}\n    exec(open('run.toml').read(), names)\n    size, accumulate = names['bs'], names['gas']",
        "python train.py",
        {"run.toml": "# café\nbs = 48  # per card\ngas = 1\n"},
    ),
    "a shell script": (
        FLAGS,
        "bash run.sh",
        {"run.sh": "ROWS=${ROWS:-48}\npython train.py \\\n  --rows $ROWS | cat\n"},
    ),
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_the_first_cure_keeps_the_effective_batch_and_holds_when_followed(check_script, tmp_path, kind):
    code, command, files = SETTINGS[kind]
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    result = check_script(code + LOOP, command=command, gpu=SMALL_CARD, remedies=True)
    cure = result.remedies[0]
    assert (result.verdict, cure.verdict, cure.keeps_training) == ("oom", "fits", True), cure
    assert {name: (tmp_path / name).read_bytes().decode() for name in files} == files
    config = {"command": command, "folder": str(tmp_path), "gpu": SMALL_CARD}
    assert answered(config, cure.set).peak_allocated_bytes == cure.peak_allocated_bytes

    if cure.patch:
        subprocess.run(["patch", "-p1", "--binary"], input=cure.patch.encode(), cwd=tmp_path, check=True)
    cured = answered({**config, "command": cure.command})
    assert (cured.verdict, cured.loop.updates) == ("fits", result.loop.updates)
    assert "--name" not in command or "it's $a b" in shlex.split(cure.command)


def test_a_smaller_batch_with_no_accumulation_is_marked(check_script):
    result = check_script("\n    size, accumulate = 48, True" + LOOP, gpu=SMALL_CARD, search=True, remedies=True)
    assert not result.remedies[0].keeps_training
    assert f"+size, accumulate = {result.max_safe_batch_size}, True" in result.remedies[0].patch


def test_a_script_with_no_loader_gets_its_safe_batch_through_its_own_flag(check_script):
    code = FLAGS + "    for _ in range(3):\n        train(torch.zeros(size, 1024, 64))"
    size = check_script(code, gpu=SMALL_CARD, search=True).max_safe_batch_size
    verdicts = [check_script(code, command=f"train.py --rows {size + more}", gpu=SMALL_CARD).verdict for more in (0, 1)]
    assert verdicts[0] == "fits" != verdicts[1]


def test_changes_are_combined_when_none_is_enough(check_script):
    code = """
        from torch.utils.checkpoint import checkpoint
        batch, accumulate, use_checkpoint = 2, 1, False
        layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 1024), nn.GELU(), nn.Linear(1024, 64)) for _ in range(8))
        layers.cuda()
        for step, x in enumerate(DataLoader(torch.zeros(8, 12_000, 64), batch), 1):
            x = x.cuda()
            for layer in layers:
                x = checkpoint(layer, x, use_reentrant=False) if use_checkpoint else layer(x)
            x.mean().backward()
            if step % accumulate == 0:
                optimizer.step()
    """
    cure = check_script(code, gpu={**SMALL_CARD, "memory": "400MiB"}, remedies=True).remedies[0]
    assert "+batch, accumulate, use_checkpoint = 1, 2, True" in cure.patch and cure.keeps_training


def test_a_time_limit_leaves_the_verdict_and_says_so(check_script):
    result = check_script(FLAGS + LOOP, gpu=SMALL_CARD, remedies=True, advice_timeout=1e-9)
    assert (result.verdict, result.remedies, "advice_timeout" in result.notes[0]) == ("oom", [], True)


TRAINING = "\nfor (x,) in loader:\n    train(x)\n"
CAUSES = {
    "a kept checkpoint": (
        "torch.save(torch.empty(115 * 2**20, device='cuda'), 'a.pt')\n"
        "import gc; gc.collect(); saved = torch.load('a.pt')\n"  # torch 2.6 keeps what it saved in a cycle
        "for _ in range(3):\n    train(torch.zeros(4096, 64))",
        "train.py:19 loads a checkpoint",
    ),
    "a copy of the weights": (
        f"big = nn.Linear(8192, 8192).cuda()\nbig(torch.zeros(8192).cuda()){TRAINING}"
        "big._register_state_dict_hook(lambda _, state, *__: {'w': state['weight'].clone()})\nbig.state_dict()",
        "a whole state dict",
    ),
    "an evaluation with gradients": (
        f"deep = nn.Sequential(nn.Linear(64, 1024), *(nn.GELU() for _ in range(20))).cuda(){TRAINING}"
        "for x in DataLoader(torch.zeros(8192, 64), 8192):\n    deep(x.cuda())",
        "torch.no_grad()",
    ),
    "kept predictions": (
        f"{TRAINING}kept = []\nwith torch.no_grad():\n"
        "    for x in DataLoader(torch.zeros(200_000, 64), 2000):\n        kept.append(model(x.cuda()))",
        "the evaluation's earlier batches",
    ),
    "one huge temporary": (
        f"{TRAINING}boxes = torch.zeros(8000, 4, device='cuda')\n(boxes[:, None] - boxes[None]).amax()",
        "float32[8000, 8000, 4] in one piece",
    ),
    "windows stitched on the card": (
        f"{TRAINING}with torch.no_grad():\n    whole = torch.zeros(256, 512, 1024, device='cuda')\n"
        "    for at in range(256):\n        whole[at] += model(torch.zeros(512, 64).cuda())",
        "on the CPU",
    ),
    "weights left unquantised": (
        "import bitsandbytes\nnet = nn.Sequential(bitsandbytes.nn.Linear4bit(64, 64), nn.Linear(64, 64))\n"
        "net.experts = nn.ParameterList([nn.Parameter(torch.empty(8, 4096, 4096), False)])\nnet.cuda()\n"
        "for (x,) in loader:\n    net[1](net[0](x.cuda())).sum().backward()",
        "`experts`",
    ),
    "the first card": (
        "net = nn.DataParallel(nn.Linear(64, 8192).cuda())\n"
        "for _ in range(3):\n    net(torch.zeros(8192, 64).cuda()).square().mean().backward()",
        "`DataParallel` at",
    ),
}


@pytest.mark.parametrize("kind", CAUSES)
def test_a_cause_in_the_code_is_named(check_script, kind):
    code, words = CAUSES[kind]
    if "bitsandbytes" in code and not find_spec("bitsandbytes"):
        pytest.skip("bitsandbytes is not installed")
    result = check_script(code, gpu={**SMALL_CARD, "count": 4}, remedies=True, advice_timeout=1e-9)
    assert result.verdict == "oom", result.reason
    assert words in result.suggestions[0]


def test_the_weights_that_every_rank_loads_are_held_against_the_host(check_script):
    code = """
        import os, torch
        net = torch.nn.Linear(16384, 16384).cuda(int(os.environ["LOCAL_RANK"]))
        net(torch.zeros(16384, device=net.weight.device)).sum().backward()
    """
    options = {"start": "", "command": "torchrun --nproc_per_node 8 train.py"}
    roomy, small = (check_script(code, host={"memory": memory}, **options) for memory in ("9GiB", "7GiB"))
    assert (roomy.verdict, roomy.host_bytes) == ("fits", pytest.approx(8 * 2**30, rel=0.001))
    assert (small.verdict, small.failure.device, "train.py:3" in small.reason) == ("oom", "host", True)
