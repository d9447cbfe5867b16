"""A jump lands on the one step that does more, however the script tells that step."""

import pytest
from checking import GIB

# No number of a step is written out, since a jump lands on those in any case.
ONCE = {
    "a long range": "step in range(3 * 4001, 10**7, 9000)",
    "a large set": "step in large",
    "a small one": "step in {3 * 4001, 10**6}",
    "a queue": "step in collections.deque(late.tolist())",
    "an array": "step in late",
    "a tensor": "step in torch.from_numpy(late)",
    "a comparison with an array": "(late <= step).sum() == 1 and not (late <= step - 1).any()",
    "NumPy's function for that": "np.isin(step, late)",
    "a fraction that is close": "math.isclose(step / 20_000, 0.615)",
    "a remainder of floats": "(step + 1) / 1024 % 12.5 == 0",
    "a remainder by a product": "(rest := (step + 1) % (59 * 113)) < 1",
    "a remainder by a function": "not np.mod(step + 1, 59 * 113)",
    "a text": "str(step).endswith('2003') and step > 9000",
    "a formatted text": "f'{step / 20_000:.4f}' in {'0.6157': 1}",
    "a logarithm": "math.log2(step + 1).is_integer() and step > 9000",
    "NumPy's logarithm": "step > 9000 and np.log2(step) % 1 == 0",
    "bits": "not step & (step - 1) and step > 9000",
    "a distance": "abs(step - 3 * 4001) < 1",
    "a rounded fraction": "round(step / 20_000, 4) == 0.6157",
    "a count that crosses a mark": "(step + 1) * 4097 // 50_000_000 > step * 4097 // 50_000_000",
    "two periods": "step and step % 125 == 0 and step % (3 * 37) == 0",
    "a period in a period": "step and step % 125 == 0 and not step // 125 % (3 * 37)",
    "a stage that is searched for": "np.searchsorted(stages, step) == 1",
    "a builtin's result": "int(math.exp(-abs(step - 3 * 4001)))",
    "a checksum": "zlib.crc32(str(step).encode()) == checksum",
    "an operator as a function": "operator.eq(step, 3 * 4001)",
    "exact fractions": "Fraction(step, 20_000) == Fraction(3, 5) + Fraction(3, 20_000)",
    "a pair": "divmod(step, 1000) == (3 * 4, 7 * 11)",
    "a pair in a set": "(step // 1000, step % 1000) in pairs",
    "a function of the script's": "level_of(step) == 27.0",
    "an array of flags": "flags[step]",
    "a list of flags": "not others[step]",
    "an array of floats": "scales[step] > 2",
}


@pytest.mark.parametrize("kind", ONCE)
def test_a_jump_lands_where_a_test_comes_true(check_script, kind):
    code = f"""
        import collections, math, operator, zlib
        from fractions import Fraction
        checksum, pairs, base = zlib.crc32(b'12' + b'003'), {{(3 * 4, 7 * 11)}}, 23.0
        def level_of(count):
            root = math.sqrt(count + 1)
            return root / 4 - base / 23 if root > 10 else 0
        import numpy as np
        large, late = {{3 * 4001, *range(10**6, 10**6 + 90_000)}}, np.array([3 * 4001, 10**6])
        flags, stages = np.arange(20_000) == late[0], np.cumsum([7 * 2001, 3])
        others, scales = (~flags).tolist(), 1 + 2.0 * flags
        for step in range(20_000):
            train(torch.zeros(8, 64))
            if {ONCE[kind]}:
                torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    result = check_script(code, rehearse=20)
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 1000


def test_a_period_behind_another_is_met(check_script):
    code = """
        import types
        args = types.SimpleNamespace(every=500, samples_every=3 * 37)
        for step in range(1, 100_000):
            train(torch.zeros(8, 64))
            if step % args.every == 0:
                evaluations = step // args.every
                if hasattr(args, "absent") and step % args.absent == 0:
                    break
                if evaluations % args.samples_every == 0:
                    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    result = check_script(code, rehearse=20)
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 1000


def test_a_formula_is_followed_through_variables(check_script):
    code = """
        for step in range(40_000):
            train(torch.zeros(8, 64))
            percent = round(100 * step / 40_000, 2)
            label = f"{percent}%"
            if label == "61.23%":
                torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    result = check_script(code, rehearse=20)
    assert result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 1000


def test_a_formula_is_tried_on_the_steps_of_the_epochs_that_are_skipped(check_script):
    code = """
        step = 0
        for epoch in range(4000):
            for _ in range(50):
                train(torch.zeros(8, 64))
                step += 1
                if str(step)[::-1] == "105371":
                    torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    assert check_script(code, rehearse=20).peak_allocated_bytes > GIB


def test_trying_a_formula_calls_nothing_of_the_script(check_script):
    code = """
        calls, stack = [], list(range(50))

        def noted(number):
            calls.append(number)
            return number

        for step in range(20_000):
            train(torch.zeros(8, 64))
            before = len(calls)
            if abs(noted(step) - 0.5) < 0 or abs(step - stack.pop()) < 0:
                pass
            stack.append(49)
            assert (len(calls), len(stack)) == (before + 1, 50)
    """
    result = check_script(code, rehearse=20)
    assert result.verdict == "fits" and result.loop.steps_rehearsed < 1000


def test_a_loop_over_flags_runs_each_value(check_script):
    code = """
        for is_due in [step == 3 * 4001 for step in range(20_000)]:
            train(torch.zeros(2**18 if is_due else 8, 64))
    """
    assert check_script(code, rehearse=20).peak_allocated_bytes > GIB


@pytest.mark.parametrize("test", ["math.sqrt(step) > 400", "math.log(step) > 12", "(step + 1) ** -0.5 < 0.0025"])
def test_a_number_that_moves_ever_more_slowly_is_no_doubt(check_script, test):
    code = f"""
        import math
        for step in range(1, 200_000):
            train(torch.zeros(8, 64))
            if {test}:
                torch.empty(2**30, dtype=torch.uint8, device="cuda")
    """
    result = check_script(code, rehearse=20)
    assert result.verdict == "fits" and result.peak_allocated_bytes > GIB and result.loop.steps_rehearsed < 1000


def test_a_test_of_bits_inside_a_model_is_met(check_script):
    code = """
        class Net(nn.Linear):
            def forward(self, x, step):
                if step & (step - 1) == 0 and step > 3 * 3001:
                    torch.empty(2**30, dtype=torch.uint8, device="cuda")
                return super().forward(x)

        net = Net(64, 8).cuda()
        for step in range(1, 20_000):
            net(torch.zeros(8, 64, device="cuda"), step).mean().backward()
    """
    assert check_script(code, rehearse=20).peak_allocated_bytes > GIB
