"""Made-up scores never improve, so an early stop would hide the late epochs unless it is put off."""

import textwrap

import pytest
from checking import GIB

START = """
import time
started = time.time()

def epoch(number):
    for _ in range(4):
        loss = train(torch.zeros(2**17 if number == 15 else 8, 64))
    return loss
"""
PATIENT = """
best, wait = float("inf"), 0
for number in range(20):
    loss = epoch(number)
    score = {score}
    if best - score > 1e-3:
        best, wait = score, 0
        {improved}
    else:
        wait += 1
    if wait >= 3:
        break
    {other_stop}
"""
LATE_FLAG = """
best, wait, stop = float("inf"), 0, False
for number in range(20):
    for part in range(3):
        loss = epoch(number)
        if not part:
            if loss.item() < best:
                best, wait = loss.item(), 0
            else:
                wait += 1
            stop |= wait >= 3
    if stop:
        break
"""


def patient(score="loss.item()", improved="", other_stop=""):
    return PATIENT.format(score=score, improved=improved, other_stop=other_stop)


SCRIPTS = {
    "in each fold": "for fold in range(2):" + textwrap.indent(patient(), "    "),
    "before another phase": patient() + "for _ in range(2): epoch(0)",
    "beside a time limit": patient(other_stop="if time.time() - started > 3600: break"),
    "beside a target": patient(other_stop="if score < 0.01: break"),
    "beside a target that the made-up score meets": patient(other_stop="if score > 0.5: break"),
    "by a flag that is read steps later": LATE_FLAG,
    "on a score from NumPy": patient(score="0 + loss.detach().cpu().numpy()"),
    "on a count": patient(score="int((loss.repeat(9) > 0).sum()) / 9"),
    "with the score in a checkpoint": patient(improved="torch.save({'score': score}, 'a.pt')") + "torch.load('a.pt')",
}


@pytest.mark.parametrize("stop", SCRIPTS)
def test_an_early_stop_is_put_off(check_script, stop):
    result = check_script(START + SCRIPTS[stop])
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


def test_a_stop_at_a_target_leaves_the_best_epoch_set(check_script):
    code = """
best = 0
for number in range(20):
    if (score := epoch(number).item()) > best:
        best, best_number = score, number
    if score > 0.95:
        break
print(best_number)
"""
    result = check_script(START + code)
    assert (result.verdict, result.peak_allocated_bytes > GIB) == ("fits", True)


def test_a_snapshot_at_each_improvement_counts_each_time(check_script):
    code = """
best, kept = float("inf"), []
for number in range(12):
    if (score := epoch(number).item()) < best:
        best = score
        kept.append(torch.empty(2**27, dtype=torch.uint8, device="cuda"))
"""
    assert check_script(START + code).peak_allocated_bytes > 12 * 2**27
