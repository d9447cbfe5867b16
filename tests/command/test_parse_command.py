import json
import subprocess
import sys

import pytest

from oomcheck.errors import InputError


@pytest.mark.parametrize(
    "start",
    ["python", "python3.11 -u", "/opt/env/bin/python -OO -X dev -Wignore", "", "env A=1 python", "nohup python"],
)
def test_a_file(parse, tmp_path, start):
    command = parse(f"{start} train.py -b {{batch_size}} -m x", batch_size=8)
    assert (command.target, command.kind, command.program) == (str(tmp_path / "train.py"), "file", "train.py")
    assert (command.arguments, command.launcher, command.ranks) == (("-b", "8", "-m", "x"), None, 1)


@pytest.mark.parametrize("start", ["python -m", "python -um", "torchrun -m", "accelerate launch --module"])
def test_a_module(parse, start):
    command = parse(f"{start} pkg.train --lr 1")
    assert (command.target, command.kind, command.arguments) == ("pkg.train", "module", ("--lr", "1"))


@pytest.mark.parametrize("start", ["", "torchrun --no-python", "accelerate launch"])
def test_a_console_script(parse, start):
    command = parse(f"{start} pytest -q")
    assert (command.kind, command.arguments) == ("function", ("-q",))
    assert "pytest" in command.target.partition(":")[0]


def test_assignments_and_options_are_kept(parse):
    command = parse(["A=x y", "env", "CUDA_VISIBLE_DEVICES=2,3", "python", "-uO", "-W", "error", "train.py", "B=2"])
    assert command.environment == {"A": "x y", "CUDA_VISIBLE_DEVICES": "2,3"}
    assert (command.python_options, command.visible_cards) == (("-u", "-O", "-Werror"), 2)


@pytest.mark.parametrize(
    "text",
    [r"""'a b' "c \" $TWO" d\ e '' '|' '${hydra}'""", "$TWO x${TWO}y ${UNSET_NAME:-4} ~/data a#b # note", "a \\\n  b"],
)
def test_text_is_split_as_a_shell_splits_it(parse, monkeypatch, text):
    monkeypatch.setenv("TWO", "1 2")
    echo = f"'{sys.executable}' -c 'import json, sys; print(json.dumps(sys.argv[1:]))' {text}"
    assert list(parse(f"python train.py {text}").arguments) == json.loads(subprocess.check_output(echo, shell=True))


@pytest.mark.parametrize(
    ("start", "cards", "ranks", "local", "added"),
    [
        ("torchrun --standalone", 8, 1, 1, ()),
        ("torchrun --nproc_per_node 8 --nnodes=2:4 --rdzv-backend c10d", None, 16, 8, ()),
        ("torchrun --nproc-per-node=gpu", 4, 4, 4, ()),
        ("CUDA_VISIBLE_DEVICES=0,1,5 torchrun --nproc auto", None, 3, 3, ()),
        ("python -m torch.distributed.run --nproc_per_node 2", None, 2, 2, ()),
        ("python -m torch.distributed.launch --nproc_per_node 2", None, 2, 2, ("--local-rank=0",)),
        ("python -m torch.distributed.launch --use_env", None, 1, 1, ()),
        ("accelerate launch", 4, 4, 4, ()),
        ("accelerate launch --multi_gpu --num_processes 16 --num_machines 2", None, 16, 8, ()),
        ("deepspeed", 2, 2, 2, ("--local_rank=0",)),
        ("deepspeed --num_gpus=4 --num_nodes 2 --no_local_rank", None, 8, 4, ()),
        ("deepspeed --include localhost:1,2", 8, 2, 2, ("--local_rank=0",)),
        ("deepspeed --hostfile hosts --exclude b:0@c", None, 7, 4, ("--local_rank=0",)),
    ],
)
def test_launchers(parse, tmp_path, start, cards, ranks, local, added):
    (tmp_path / "hosts").write_text("a slots=4\n# d slots=4\nb slots=4\nc slots=4\n")
    command = parse(f"{start} train.py --nnodes 9", cards=cards)
    assert (command.ranks, command.local_ranks, command.arguments) == (ranks, local, (*added, "--nnodes", "9"))


@pytest.mark.parametrize(("kind", "ranks"), [("MULTI_GPU", 4), ("'NO'", 1)])
def test_accelerates_default_config_gives_the_ranks(parse, tmp_path, kind, ranks):
    (tmp_path / "hf/accelerate").mkdir(parents=True)
    (tmp_path / "hf/accelerate/default_config.yaml").write_text(f"distributed_type: {kind}\nnum_processes: 4")
    assert parse("accelerate launch train.py", cards=8).ranks == ranks


@pytest.mark.parametrize(
    ("flags", "launcher", "ranks"),
    [
        ("", None, 1),
        ("--nproc_per_node 4", "torchrun", 4),
        ("--accelerate_config zero3 --num_processes=2", "accelerate", 2),
    ],
)
def test_trl_is_the_script_that_it_launches(parse, flags, launcher, ranks):
    pytest.importorskip("trl")
    command = parse(f"trl sft --model_name_or_path m {flags} --bf16")
    assert command.target.endswith("trl/scripts/sft.py")
    assert (command.launcher, command.ranks, command.arguments) == (
        launcher,
        ranks,
        ("--model_name_or_path", "m", "--bf16"),
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "names no program"),
        ("bash -e run.sh", "`run.sh` is a shell script(?s:.*)Python line"),
        ("./run", "shell script"),
        ("torchrun run", "shell script"),
        ("python train.py | tee log", "a pipe"),
        (["python", "train.py", "|", "tee"], "a pipe"),
        ("python train.py > log", "a redirection"),
        ("cd x && python train.py", "`&&`"),
        ("python train.py\npython train.py", "several lines"),
        ("python train.py --n $(nproc)", "substitution"),
        ("python train.py $UNSET_NAME", "not set"),
        ("python train.py 'a", "never closed"),
        ("python trian.py", "Did you mean `train.py`"),
        ("trian.py", "no script"),
        ("python", "no script"),
        ("python -c pass", "in a file"),
        ("python -m train.py", "not a module's name"),
        ("pyhton train.py", "Did you mean `python`"),
        ("ls", "not a Python program"),
        ("srun python train.py", "cannot follow `srun`"),
        ("torchrun --nproc_per_node 2", "no script"),
        ("torchrun --nproc_per_node 0 train.py", "not a count"),
        ("accelerate config", "only with `launch`"),
        ("accelerate launch --config_file no.yaml train.py", "cannot be read"),
        ("CUDA_VISIBLE_DEVICES= python train.py", "hides every card"),
        ("python train.py -b {batch_size}", "no batch size"),
    ],
)
def test_refusals_name_the_cause_and_a_remedy(parse, tmp_path, line, message):
    (tmp_path / "run").write_text("#!/usr/bin/env bash\npython train.py\n")
    with pytest.raises(InputError, match=message) as caught:
        parse(line)
    assert caught.value.key == "command"
    assert caught.value.remedy


@pytest.mark.parametrize("tail", ["train.py -- --rows=2", "train.py a -- b", "train.py --rows=2"])
def test_the_script_gets_the_arguments_that_torchrun_would_give_it(parse, tail):
    from torch.distributed.run import get_args_parser

    assert list(parse(f"torchrun {tail}").arguments) == get_args_parser().parse_args(tail.split()).training_script_args


def test_a_launcher_takes_the_start_of_a_flag(parse):
    assert [parse(f"{start} train.py").ranks for start in ("deepspeed --num_gpu 8", "torchrun --nproc 4")] == [8, 4]
