"""torchvision and timm, whose pretrained models are built without their weights."""

from oomcheck.integrations.no_weights import no_weights
from oomcheck.patching import patch_on_import


def skip_weights() -> None:
    patch_on_import("torchvision.models._api", "WeightsEnum.get_state_dict", no_weights)
    patch_on_import("timm.models._builder", "load_pretrained", no_weights)
