"""What a script gathers over steps that a jump passes has its full size afterwards."""

import pytest
from checking import MIB

ROW = "torch.zeros(2**15)"
WAYS = {
    "a dict by number": ("{}", f"kept[step] = {ROW}.cuda().cpu()", "torch.stack([kept[key] for key in sorted(kept)])"),
    "a dict by name": ("{}", f"kept[f'{{step}}.png'] = {ROW}.cuda().cpu()", "torch.stack(list(kept.values()))"),
    "a tuple": ("()", f"kept += ({ROW}.cuda().cpu(),)", "torch.stack(kept)"),
    "an array": ("np.zeros(0)", "kept = np.append(kept, [step, step])", "torch.empty(len(kept), 2**14)"),
    "a tensor": ("torch.zeros(0, 4)", "kept = torch.cat([kept, torch.zeros(2, 4)])", "torch.empty(len(kept), 2**14)"),
}


@pytest.mark.parametrize("way", WAYS)
def test_results_on_the_host_are_whole_when_they_go_to_the_card(check_script, way):
    start, add, join = WAYS[way]
    code = f"""
        import numpy as np

        kept = {start}
        for step in range(8000):
            train(torch.zeros(1, 64))
            {add}
        {join}.cuda()
        """
    result = check_script(code, rehearse=20)
    assert result.doubts == [] and result.loop.steps_rehearsed < 1000
    assert 1000 * MIB < result.peak_allocated_bytes < 1050 * MIB


def test_a_dict_whose_keys_come_again_stops_growing(check_script):
    code = f"""
        kept = {{}}
        for step in range(40_000):
            train(torch.zeros(1, 64))
            kept[step % 8000] = {ROW}.cuda()
        """
    assert 1000 * MIB < check_script(code, rehearse=20).peak_allocated_bytes < 1050 * MIB


def test_a_periodic_peak_meets_a_pile_just_before_it_is_first_emptied(check_script):
    code = """
        kept = []
        for step in range(1, 3001):
            train(torch.zeros(1, 64))
            kept.append(torch.empty(2**20, dtype=torch.uint8, device="cuda"))
            if step % 70 == 0:
                torch.empty(2**30, dtype=torch.uint8, device="cuda")
            if step % 2000 == 0:
                kept.clear()
        """
    assert check_script(code, rehearse=20).peak_allocated_bytes > (1960 + 1024) * MIB
