"""Lets a job load weights as it always does, with nothing downloaded or read. `verify` does the same on a card."""

from oomcheck.integrations import checkpoints, diffusers, huggingface_hub, pytorch, safetensors, vision
from oomcheck.integrations.transformers import loading


def install() -> None:
    checkpoints.install()
    safetensors.install_loading()
    for library in (pytorch, huggingface_hub, vision, diffusers, loading):
        library.skip_weights()
