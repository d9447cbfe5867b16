import json
from pathlib import Path

import pytest

from oomcheck.config import load_config
from oomcheck.errors import InputError
from oomcheck.model_script import models as job_models
from oomcheck.starter.factory import sketch_factory
from oomcheck.starter.writing import config_text
from oomcheck.tracing import failures

IDS = {"shape": ["batch"], "dtype": "int64"}
MODELS = """
from dataclasses import dataclass
import torch
from torch import nn

@dataclass
class LmConfig:
    vocab_size: int
    width: int = 16

@dataclass
class DataConfig:
    path: str

class Lm(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.net = nn.Sequential(nn.Embedding(config.vocab_size, config.width), nn.Linear(config.width, 5))
    def forward(self, idx):
        return self.net(idx)

def annotated(settings: "LmConfig | None"):
    return Lm(settings)

class Tagger(nn.Module):
    def __init__(self, vocab_size, width=16):
        super().__init__()
        self.embed, self.head = nn.Embedding(vocab_size, width), nn.Linear(width, 5)
    def forward(self, words, attention_mask, cache=None):
        return self.head(self.embed(words) * attention_mask[..., None])

class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(2 * 26 * 26, 10))
    def forward(self, x):
        return self.net(x)

class Halving(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Conv2d(3, 4, 2, stride=2)
    def forward(self, image):
        return {"map": self.net(image)}

class Language(Tagger):
    def forward(self, idx, targets=None):
        scores = self.head(self.embed(idx[:, : int(idx.sum())]))
        return scores, nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten())
"""


@pytest.fixture(autouse=True)
def models(project):
    Path("starter_models.py").write_text(MODELS)


def test_the_config_runs_as_it_is_from_another_folder(real_cli):
    Path("jobs").mkdir()
    assert real_cli("init", "starter_models.py:Tagger", "-o", "jobs/a.yaml", "--gpu", "T4", "--no-check").code == 0
    text = Path("jobs/a.yaml").read_text()
    assert "../starter_models.py:Tagger" in text and "# width: 16" in text and "also takes: cache" in text
    assert real_cli("run", "jobs/a.yaml", "--no-search", "--set", "dims.length=77").out.startswith("FITS")


@pytest.mark.parametrize(
    ("name", "loss", "output", "dims", "labels"),
    [
        ("Digits", "cross_entropy", None, {"size": 28}, ["batch"]),
        ("Halving", "mse", "map", {"size": 224}, ["batch", 4, "size // 2", "size // 2"]),
        ("Language", "model", 1, {"length": 128}, None),
    ],
)
def test_inputs_and_loss_are_found_by_trying(name, loss, output, dims, labels):
    source = f"starter_models.py:{name}"
    Path("a.yaml").write_text(config_text("factory", source, sketch_factory(source, {}), "t4", gpu_guessed=False))
    settings = load_config("a.yaml").settings
    assert (settings.loss, settings.model.output, settings.dims) == (loss, output, dims)
    assert [target.shape for target in settings.targets.values()] == ([labels] if labels else [])


def test_a_hugging_face_model_keeps_its_head_and_its_longest_length():
    pytest.importorskip("transformers")
    from oomcheck.starter.hub import sketch_hub_model

    saved = {"model_type": "bert", "architectures": ["BertForTokenClassification"], "max_position_embeddings": 64}
    Path("config.json").write_text(json.dumps(saved))
    sketch = sketch_hub_model(".", {}, None)
    assert (sketch.task, sketch.dims) == ("token-classification", {"tokens": 64})


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("starter_models.py:Tagger -o fits.yaml", "never overwritten"),
        ("starter_models.py", "starter_models.py:Net"),
        ("nowhere.py:Net", "no file"),
        ("starter_models.py:Tagger --task ctc", "Hugging Face"),
    ],
)
def test_refusals_write_nothing(real_cli, arguments, said):
    before = Path("fits.yaml").read_text()
    ran = real_cli("init", *arguments.split(), "--gpu", "t4")
    assert ran.code == 2 and said in ran.err
    assert Path("fits.yaml").read_text() == before and not Path("oomcheck.yaml").exists()


@pytest.mark.parametrize(("name", "argument"), [("Lm", "config"), ("annotated", "settings")])
def test_a_dataclass_argument_is_spelled_out(name, argument):
    source = f"starter_models.py:{name}"
    text = config_text("factory", source, sketch_factory(source, {}), "t4", gpu_guessed=False)
    Path("a.yaml").write_text(text)
    settings = load_config("a.yaml").settings
    assert settings.model.args == {argument: {"_CLASS_": "LmConfig", "vocab_size": 32000}}
    assert "# width: 16" in text and settings.inputs["idx"].dtype == "int64"
    given = sketch_factory(source, {f"{argument}.width": 4}).args
    assert given == {argument: {"_CLASS_": "LmConfig", "width": 4, "vocab_size": 32000}}


def test_the_job_builds_a_dataclass_argument():
    def built(**fields):
        config = {"model": {"factory": "starter_models.py:Lm", "args": {"config": fields}}, "inputs": {"idx": IDS}}
        settings = load_config(config).settings
        return job_models._construct(settings.model, settings.training, "model")

    assert built(_CLASS_="LmConfig", vocab_size=7, width=3).net[0].weight.shape == (7, 3)
    with pytest.raises(InputError, match=r"model.args.config: .*\nIt takes vocab_size, width"):
        built(_CLASS_="LmConfig", vocab_size=7, depth=3)
    with pytest.raises(InputError, match="Did you mean `LmConfig`"):
        built(_CLASS_="LMConfg")


@pytest.mark.parametrize(("name", "native"), [("einops_not_here", False), ("selective_scan_cuda", True)])
def test_a_missing_module_is_called_that(name, native):
    with pytest.raises(ModuleNotFoundError) as raised:
        __import__(name)
    error = failures.explain(raised.value)
    assert f"imports `{name}`" in error.reason and "not installed" in error.reason
    assert ("extension" in error.remedy) == native
