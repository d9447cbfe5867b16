"""Losses."""

import torch
import torch.nn.functional as F

from tools.operators.case import constant, floats, function, images, indices

LOGITS, LABELS = floats(4096, 32000), indices(4096)
PAIR = (floats(32, 80, 1000), constant(32, 80, 1000))


def ctc(logits: torch.Tensor, labels: torch.Tensor, zero_infinity: bool = False) -> torch.Tensor:
    frames, count = logits.shape[:2]
    log_probs = logits.log_softmax(-1, dtype=torch.float32)
    return F.ctc_loss(log_probs, labels, [frames] * count, [labels.shape[1]] * count, zero_infinity=zero_infinity)


CASES = {
    "cross_entropy": function(F.cross_entropy, LOGITS, LABELS),
    "cross_entropy_each": function(lambda x, y: F.cross_entropy(x, y, reduction="none"), LOGITS, LABELS),
    "cross_entropy_smoothed": function(lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), LOGITS, LABELS),
    "cross_entropy_soft": function(F.cross_entropy, floats(1024, 1000), constant(1024, 1000)),
    "cross_entropy_sequence": function(F.cross_entropy, floats(8, 5000, 256), indices(8, 256)),
    "cross_entropy_pixels": function(F.cross_entropy, images(8, 21, 256, 256), indices(8, 256, 256)),
    "nll": function(F.nll_loss, LOGITS, LABELS),
    "mse": function(F.mse_loss, *PAIR),
    "l1": function(F.l1_loss, *PAIR),
    "smooth_l1": function(F.smooth_l1_loss, *PAIR),
    "huber": function(F.huber_loss, *PAIR),
    "binary_cross_entropy": function(F.binary_cross_entropy, *PAIR),
    "binary_cross_entropy_logits": function(F.binary_cross_entropy_with_logits, *PAIR),
    "kl_div": function(lambda x, y: F.kl_div(x, y, reduction="batchmean"), *PAIR),
    "cosine_similarity": function(F.cosine_similarity, floats(4096, 768), floats(4096, 768)),
    "triplet": function(F.triplet_margin_loss, *(floats(4096, 512),) * 3),
    "ctc": function(ctc, floats(800, 16, 500), indices(16, 120)),
    "ctc_short": function(ctc, floats(100, 16, 29), indices(16, 20)),
    "ctc_zero_infinity": function(lambda x, y: ctc(x, y, True), floats(800, 16, 500), indices(16, 120)),
}
