"""Two training steps of a reference case under PyTorch's MemTracker and FakeTensorMode. Prints the peak as JSON.

Usage: python -m benchmarks.memtracker CONFIG

This is the use that MemTracker's own documentation shows. The tensors are fake CUDA tensors where CUDA is available,
the mock GPU included, and fake CPU tensors otherwise. A case with `data` runs at its largest batch.
"""

import argparse
import json
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker

from tools.reference.real.batches import largest_batch
from tools.reference.real.case import Case
from tools.reference.real.losses import compute_loss
from tools.reference.real.model import adapt, construct, make_optimizer
from tools.reference.real.tensors import HALF, make_tensors

UPDATES = 2


def make_fake(model: torch.nn.Module, device: str) -> None:
    """Models are built on the meta device first, since `Module.to` and `trunc_normal_` fail on fake parameters."""
    fakes: dict[torch.Tensor, torch.Tensor] = {}
    for module in model.modules():
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if tensor not in fakes:
                fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                fakes[tensor] = torch.nn.Parameter(fake, tensor.requires_grad) if is_parameter else fake
            setattr(module, name, fakes[tensor])


def peak_bytes(case: Case) -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, dims, sizes = case.section("training"), case.section("dims"), largest_batch(case)
    precision, accumulation = training.get("precision", "fp32"), training.get("gradient_accumulation", 1)
    keep_output = training.get("keep_output", "until_next_forward")
    with torch.device("meta"):
        model = adapt(case, construct(case))
    with FakeTensorMode(allow_non_fake_inputs=True):
        make_fake(model, device)
        optimizer = make_optimizer(case, model)
        for group in optimizer.param_groups:  # CUDA's default, which PyTorch does not choose for fake tensors
            if device == "cuda" and group.get("foreach") is None and not group.get("fused"):
                group["foreach"] = True
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            for step in range(1, UPDATES * accumulation + 1):
                inputs = make_tensors(case, "inputs", sizes, dims, device)
                targets = make_tensors(case, "targets", sizes, dims, device)
                with torch.autocast(device, HALF.get(precision[:4]), enabled=precision.endswith("-mixed")):
                    output = model(**inputs)
                    loss = compute_loss(case, output, targets)
                if keep_output == "until_loss":
                    output = None
                loss.backward()
                if step % accumulation == 0:
                    if "clip_grad_norm" in training:
                        torch.nn.utils.clip_grad_norm_(model.parameters(), training["clip_grad_norm"])
                    optimizer.step()
                    optimizer.zero_grad()
                if keep_output == "until_step_end":
                    output = None
                del inputs, targets, loss
                tracker.reset_mod_stats()
    peaks = tracker.get_tracker_snapshot("peak")
    return max(peak["Total"] for place, peak in peaks.items() if place.type == device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path)
    print(json.dumps({"peak_allocated_bytes": peak_bytes(Case.load(parser.parse_args().config))}))


if __name__ == "__main__":
    main()
