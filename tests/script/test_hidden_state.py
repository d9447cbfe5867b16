"""A call is not made hollow if what it reads, or what earlier calls left, is not as it was for its trace."""

import pytest
from checking import GIB, MIB

LOOP = """
for step in range(48):
    is_last = step % 4 == 3
    before(is_last)
    model(torch.ones(3000 if step == 42 else 64 + step % 5 * 8, 64, device="cuda")).mean().backward()
    if is_last:
        optimizer.step()
        optimizer.zero_grad()
"""
SHARDED = """
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("nccl")
torch.cuda.set_device(torch.distributed.get_rank())
model = fully_shard(model.cuda())
optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.set_requires_gradient_sync
"""
ON_THE_WEIGHTS = """
def add_up(weight):
    weight.total = weight.grad.double() if weight.total is None else weight.total.add_(weight.grad)
    weight.grad = None

def before(is_last):
    for weight in model.parameters() if step % 4 == 0 else ():
        weight.total = None

for weight in model.parameters():
    weight.register_post_accumulate_grad_hook(add_up)
"""


def test_gradients_that_a_hook_adds_up_are_there_at_the_largest_batch(check_script):
    hollow, traced = (check_script(ON_THE_WEIGHTS + LOOP, hollow_calls=each) for each in (True, False))
    assert hollow.peak_allocated_bytes == traced.peak_allocated_bytes
    assert hollow.loop.batches_traced < 24


def test_the_whole_gradients_that_fsdp_keeps_between_updates_count_as_gradients(check_script):
    keys = {"command": "torchrun --nproc_per_node 4 train.py", "gpu": "4xt4"}
    hollow, traced = (check_script(SHARDED + LOOP, hollow_calls=each, **keys) for each in (True, False))
    assert hollow.peak_allocated_bytes == traced.peak_allocated_bytes
    assert hollow.breakdown["gradients"] >= 4 * 2**20  # the larger layer, unsharded


READER = """
import collections, contextvars, ctypes, functools, threading, weakref
import numpy as np

class Settings:
    times, _only = 1, None

    @classmethod
    def get(cls):
        cls._only = cls._only or cls()
        return cls._only

class Repeated(torch.autograd.Function):
    times = 1
    forward = staticmethod(lambda _, x: x * 1)
    backward = staticmethod(lambda _, gradient: gradient.repeat(Repeated.times, 1)[:64] * 1)

class Last(nn.Linear):
    def forward(self, x):
        return Repeated.apply(x).repeat({read}, 1)

def helper(*, options={{"times": 1}}):
    return options["times"]

@functools.cache
def cached():
    return times

model.append(Last(1, 1).cuda())
local, variable, settings, number = threading.local(), contextvars.ContextVar("times"), Settings(), ctypes.c_int()
reference, table, array, tensor = weakref.ref(settings), [1] * 999, np.ones(999, int), torch.ones(999).long()
nested, names = {{"a": {{"b": {{"c": {{"d": {{"e": {{"f": {{"g": {{"h": {{}}}}}}}}}}}}}}}}}}, {{}}
for step in range(50):
    times = 90 if step == 40 else 1
    {write}
    train(torch.ones(64, 64))
"""
DEEP = "nested['a']['b']['c']['d']['e']['f']['g']['h']['times']"
PLACES = {
    "a thread's own variable": ("local.times", "{} = times"),
    "a context variable": ("variable.get()", "variable.set(times)"),
    "a field in C": ("number.value", "{} = times"),
    "an attribute of a weight": ("self.weight.times", "model[-1].weight.times = times"),
    "an attribute of a function": ("helper.times", "{} = times"),
    "a default": ("helper()", "helper.__kwdefaults__['options']['times'] = times"),
    "a cached function": ("cached()", "cached.cache_clear()"),
    "a singleton": ("Settings.get().times", "{} = times"),
    "a weak reference": ("reference().times", "{} = times"),
    "a long list": ("table[500]", "{} = times"),
    "a long array": ("int(array[500])", "array[500] = times"),
    "a long tensor": ("int(tensor[500])", "tensor[500] = times"),
    "a deep config": (DEEP, "{} = times"),
    "a key": ("next(iter(names))", "names = {{times: None}}"),
    "a class that backward reads": ("1", "Repeated.times = times"),
    "a global that a weight's hook reads": (
        "1",
        "step or model[0].weight.register_hook(lambda gradient: gradient.repeat(4 * times, 1)[:1024] * 1)",
    ),
    "a hook on all modules": (
        "1",
        "hook = nn.modules.module.register_module_forward_hook(lambda *seen: seen[2].repeat(90, 1).sum() * 0 + seen[2])"
        " if step == 40 else step == 41 and hook.remove()",
    ),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_setting_that_changes_for_one_step_is_seen_wherever_it_is_kept(check_script, place):
    read, write = PLACES[place]
    result = check_script(READER.format(read=read, write=write.format(read)))
    usual = check_script(READER.format(read="1", write="pass"))
    assert result.peak_allocated_bytes > usual.peak_allocated_bytes + 10 * MIB and result.loop.batches_traced < 12


def test_so_is_one_that_the_script_puts_on_an_input(check_script):
    code = """
        class Repeating(nn.Linear):
            def forward(self, x):
                return super().forward(x.repeat(x.times, 1))
        model.insert(0, Repeating(64, 64).cuda())
        for step in range(50):
            x = torch.ones(64, 64, device="cuda")
            x.times, x.label = 4096 if step == 40 else 1, f"batch {step}"
            train(x)
    """
    result = check_script(code)
    assert result.peak_allocated_bytes > GIB and result.loop.batches_traced < 12


def test_a_lasting_change_that_no_description_shows_is_seen_at_the_end(check_script):
    code = """
        linear = nn.functional.linear
        for step in range(120):
            if step == 80:
                vars(nn.functional)["linear"] = lambda x, *weights: linear(x.repeat(4096, 1), *weights)[: len(x)]
            train(torch.ones(64, 64))
    """
    assert check_script(code).peak_allocated_bytes > GIB


@pytest.mark.parametrize(
    "change",
    [
        "nn.functional.linear = wide if step == 40 else linear",
        "setattr(nn.functional, 'linear', wide if step == 40 else linear)",
        "nn.functional.linear = wide; times = 4096 if step == 40 else 1",
    ],
)
def test_a_librarys_function_that_the_script_replaces_is_part_of_the_model(check_script, change):
    code = f"""
        linear, times = nn.functional.linear, 4096
        def wide(x, *weights):
            return linear(x.repeat(times, 1), *weights)[: len(x)]
        for step in range(50):
            {change}
            train(torch.ones(64, 64))
    """
    result = check_script(code)
    assert result.peak_allocated_bytes > GIB and result.loop.batches_traced < 12


def test_an_optimizer_makes_its_state_again_once_that_is_emptied(check_script):
    code = """
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(50):
            train(torch.ones(3000 if step == 42 else 64, 64))
            if step % 10 == 9:
                optimizer.state.update({weight: {} for weight in model.parameters()})
    """
    assert check_script(code).peak_allocated_bytes == check_script(code, hollow_calls=False).peak_allocated_bytes


def test_a_reference_cycle_that_only_each_update_leaves_is_a_doubt(check_script):
    code = """
        for step in range(40):
            model(torch.ones(8, 64, device="cuda")).sum().backward()
            if step % 4 == 3:
                optimizer.step()
                record = {"copy": torch.empty(2**24, device="cuda")}
                record["itself"] = record
                del record
    """
    result = check_script(code)
    assert result.verdict == "unknown" and "reference cycle" in result.reason
