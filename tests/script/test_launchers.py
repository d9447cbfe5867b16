"""One program under each way of starting it."""

from importlib.util import find_spec

import pytest

from oomcheck import InputError

DDP = """
import os, torch
import torch.distributed as dist
from torch import nn

def work(rank, size):
    dist.init_process_group("nccl", rank=rank, world_size=size)
    model = nn.parallel.DistributedDataParallel(nn.Linear(2048, 2048).to(rank), device_ids=[rank])
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(100):
        model(torch.zeros(8, 2048, device=rank)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()

if "RANK" in os.environ:
    work(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
else:
    torch.multiprocessing.spawn(work, (torch.cuda.device_count(),), nprocs=torch.cuda.device_count())
"""
WEIGHTS = 4 * 2048 * 2049


def skip_without_deepspeed(text):
    if "deepspeed" in text and not find_spec("deepspeed"):
        pytest.skip("DeepSpeed is not installed")


@pytest.mark.parametrize(
    ("command", "count"),
    [
        ("torchrun --nproc_per_node 4 train.py", None),
        ("accelerate launch --multi_gpu --num_processes 4 train.py", None),
        ("accelerate launch train.py", 4),
        ("accelerate launch --gpu_ids 0,1,2,3 train.py", None),
        ("PET_NPROC_PER_NODE=2 torchrun --nnodes 2:4 --rdzv_backend c10d train.py", None),
        ("CUDA_VISIBLE_DEVICES=0,1,2,5 python -m torch.distributed.run --nproc_per_node auto train.py", None),
        ("python -m torch.distributed.launch --nproc_per_node 4 train.py", None),
        ("deepspeed --num_gpu 4 train.py", None),
        ("deepspeed --include localhost:1,2,4,5 train.py", None),
        ("for r in 0 1 2 3; do RANK=$r WORLD_SIZE=4 python train.py & done; wait", None),
        ("python train.py", 4),
    ],
)
def test_ddp_has_its_ranks_and_its_buckets(check_script, command, count):
    skip_without_deepspeed(command)
    result = check_script(DDP, start="", command=command, gpu={"name": "t4", "count": count})
    assert (result.verdict, result.run.world_size) == ("fits", 4)
    assert result.peak_allocated_bytes > 6 * WEIGHTS  # with gradients, buckets, two moments and Adam's temporary


@pytest.mark.parametrize("launcher", ["torchrun --nproc_per_node gpu", "accelerate launch --multi_gpu", "deepspeed"])
def test_every_card_is_not_taken_for_one(check_script, launcher):
    skip_without_deepspeed(launcher)
    with pytest.raises(InputError, match="8xh100"):
        check_script(DDP, start="", command=f"{launcher} train.py")


@pytest.mark.parametrize(
    ("config", "variable"),
    [
        ("distributed_type: FSDP\nfsdp_config: {fsdp_version: 2, fsdp_reshard_after_forward: true}", "FSDP_VERSION"),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 2}", "ACCELERATE_DEEPSPEED_ZERO_STAGE"),
    ],
)
def test_accelerates_config_arrives(check_script, tmp_path, config, variable):
    skip_without_deepspeed(config)
    (tmp_path / "a.yaml").write_text(f"{config}\nmixed_precision: bf16\nnum_processes: 4\nnum_machines: 1")
    code = f"{DDP}\nassert os.environ['{variable}'] == '2' and os.environ['MASTER_ADDR'] == '127.0.0.1'"
    result = check_script(code, start="", command="accelerate launch --config_file a.yaml train.py")
    assert (result.verdict, result.run and result.run.world_size) == ("fits", 4), result.advice


def test_a_resumed_run_has_its_optimizer_state_from_the_start(check_script, tmp_path):
    import torch

    model = torch.nn.Linear(512, 512)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.zeros(512)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 900}, tmp_path / "last.pt")
    before = (tmp_path / "last.pt").read_bytes()
    code = """
        import torch
        model = torch.nn.Linear(512, 512).cuda()
        optimizer = torch.optim.Adam(model.parameters())
        saved = torch.load("last.pt", map_location="cuda")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        for step in range(saved["step"], 1000):
            model(torch.zeros(8, 512).cuda()).sum().backward()
            optimizer.step()
        torch.save(model.state_dict(), "last.pt")
    """
    result = check_script(code, start="")
    assert (result.verdict, result.run.steps) == ("fits", 100)
    assert (tmp_path / "last.pt").read_bytes() == before


def test_hydra_overrides_reach_the_script_and_its_folders_are_not_made(check_script, tmp_path):
    pytest.importorskip("hydra")
    (tmp_path / "settings.yaml").write_text("rows: 8\n")
    code = """
        import hydra

        @hydra.main(config_path=".", config_name="settings", version_base="1.1")
        def main(settings):
            for _ in range(20):
                train(torch.zeros(settings.rows, 64))

        main()
    """
    result = check_script(code, command="python train.py rows=4096")
    assert (result.verdict, result.run.batch_size) == ("fits", 4096)
    assert not (tmp_path / "outputs").exists()


def test_the_command_can_set_the_allocator(check_script):
    code = "for (x,) in loader:\n    train(x)\n"
    plain = check_script(code)
    expandable = check_script(code, command="PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True python train.py")
    assert any("expandable_segments" in sentence for sentence in expandable.assumptions)
    assert not any("expandable_segments" in sentence for sentence in plain.assumptions)


def test_a_prefetch_thread_counts(check_script):
    result = check_script("""
        import queue, threading
        ready = queue.Queue(2)
        def fetch():
            for (x,) in DataLoader(TensorDataset(torch.zeros(1, 64).expand(200_000, -1)), 10_000):
                ready.put(x.cuda())
            ready.put(None)
        threading.Thread(target=fetch, daemon=True).start()
        while (x := ready.get()) is not None:
            train(x)
    """)
    assert result.verdict == "fits"
    assert result.peak_allocated_bytes > 3 * 4 * 10_000 * 1024


def test_lightning_starts_its_own_ranks(check_script):
    pytest.importorskip("lightning")
    code = """
        import lightning, torch

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(64, 4096)
            def training_step(self, batch):
                return self.layer(batch).mean()
            def validation_step(self, batch):
                self.log("loss", self.layer(batch).mean())
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        sizes = (8000, 8), (2**14, 8192)
        loaders = [torch.utils.data.DataLoader(torch.zeros(count, 64), size) for count, size in sizes]
        options = dict(max_epochs=20, val_check_interval=200, num_sanity_val_steps=0, accumulate_grad_batches=2)
        lightning.Trainer(devices=2, **options).fit(Task(), *loaders)
    """
    result = check_script(code, start="", gpu={"name": "t4", "count": 2}, rehearse=50)
    assert (result.verdict, result.run.world_size, result.run.steps) == ("fits", 2, 10_000)
    assert result.loop.steps_skipped > 5000
    assert (result.loop.framework, result.loop.accumulation) == ("Lightning", 2)
    assert result.peak_allocated_bytes > 4 * 8192 * 4096


def test_from_pretrained_gives_what_scripts_read_of_it(check_script, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.LlamaConfig(**sizes).save_pretrained(tmp_path / "llama")
    transformers.GenerationConfig(num_beams=7).save_pretrained(tmp_path / "llama")
    transformers.BertConfig(**sizes).save_pretrained(tmp_path / "bert")
    result = check_script("""
        from transformers import AutoModelForCausalLM, BertModel
        llama, info = AutoModelForCausalLM.from_pretrained("llama", output_loading_info=True)
        assert (llama.generation_config.num_beams, info["missing_keys"]) == (7, [])
        assert BertModel.from_pretrained("bert", add_pooling_layer=False).pooler is None
        train(torch.zeros(4, 64))
    """)
    assert result.verdict == "fits", result.advice
