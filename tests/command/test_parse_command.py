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
    assert command.arguments == ("-b", "8", "-m", "x")


@pytest.mark.parametrize("start", ["python -m", "python -um"])
def test_a_module(parse, start):
    command = parse(f"{start} pkg.train --lr 1")
    assert (command.target, command.kind, command.arguments) == ("pkg.train", "module", ("--lr", "1"))


def test_a_console_script(parse):
    command = parse("pytest -q")
    assert (command.kind, command.arguments) == ("function", ("-q",))
    assert "pytest" in command.target.partition(":")[0]


def test_assignments_and_options_are_kept(parse):
    command = parse(["A=x y", "env", "CUDA_VISIBLE_DEVICES=2,3", "python", "-uO", "-W", "error", "train.py", "B=2"])
    assert command.environment == {"A": "x y", "CUDA_VISIBLE_DEVICES": "2,3"}
    assert (command.python_options, command.needs_own_process) == (("-u", "-O", "-Werror"), True)


@pytest.mark.parametrize(
    "text",
    [r"""'a b' "c \" $TWO" d\ e '' '|' '${hydra}'""", "$TWO x${TWO}y ${UNSET_NAME:-4} ~/data a#b # note", "a \\\n  b"],
)
def test_text_is_split_as_a_shell_splits_it(parse, monkeypatch, text):
    monkeypatch.setenv("TWO", "1 2")
    echo = f"'{sys.executable}' -c 'import json, sys; print(json.dumps(sys.argv[1:]))' {text}"
    assert list(parse(f"python train.py {text}").arguments) == json.loads(subprocess.check_output(echo, shell=True))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bash -e run.sh", ["bash", "-e", "run.sh"]),
        ("run.sh a", ["bash", "run.sh", "a"]),
        ("./run.sh", ["bash", "./run.sh"]),
        ("srun python train.py", ["srun", "python", "train.py"]),
        (["python", "train.py", "a b", "|", "tee"], ["bash", "-c", "python train.py 'a b' | tee"]),
        *(
            (line, ["bash", "-c", line])
            for line in ("cd x && python a.py", "python a.py\npython b.py", "python a.py $(nproc)", "N=1; echo $N")
        ),
    ],
)
def test_any_other_command_is_a_program(parse, tmp_path, line, words):
    (tmp_path / "run.sh").write_text("python train.py\n")
    assert (parse(line).kind, parse(line).words) == ("program", words)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "names no program"),
        ("python run.sh", "`run.sh` is a shell script(?s:.*)bash run.sh"),
        ("python train.py $UNSET_NAME", "not set"),
        ("python train.py 'a", "never closed"),
        ("python trian.py", "Did you mean `train.py`"),
        ("trian.py", "no script"),
        ("python", "no script"),
        ("python -", "in a file"),
        ("python -m train.py", "not a module's name"),
        ("pyhton train.py", "Did you mean `python`"),
        ("ssh node python train.py", "`ssh` acts outside"),
        ("docker run image", "`docker` acts outside"),
        ("CUDA_VISIBLE_DEVICES= python train.py", "hides every card"),
        ("python train.py -b {batch_size}", "no batch size"),
    ],
)
def test_refusals_name_the_cause_and_a_remedy(parse, tmp_path, line, message):
    (tmp_path / "run.sh").write_text("python train.py\n")
    with pytest.raises(InputError, match=message) as caught:
        parse(line)
    assert caught.value.key == "command"
    assert caught.value.remedy
