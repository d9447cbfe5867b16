"""Writes the training script of a recipe. Its tensors are large on the card and small on the host."""

import textwrap
from dataclasses import dataclass, field

from tools.generated.recipe import Recipe

_START = """\
import collections
import copy
import random
import types

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4096), nn.GELU())
        self.head = nn.Linear(4096, 256)

    def forward(self, x):
        return self.head({body})


torch.manual_seed(0)
model = Net().cuda()
optimizer = torch.optim.{optimizer}(model.parameters(), 0.01)"""
_VARYING = """\
chance = random.Random(0)
samples = [torch.zeros(int(32 + 224 * chance.random() ** 8), 4) for _ in range({samples})]
pad = lambda rows: nn.utils.rnn.pad_sequence(rows, batch_first=True)
loader = DataLoader(samples, 8, shuffle={shuffle}, collate_fn=pad)"""
_STREAM = """\
class Stream(IterableDataset):
    def __iter__(self):
        for _ in range({samples}):
            yield torch.zeros(256, 4)
loader = DataLoader(Stream(), 8)"""
_FOREVER = """\
def forever():
    while True:
        {}"""
_EVALUATE = """\
@torch.no_grad()
def evaluate():
    model.eval()
    for _ in range(2):
        model(torch.zeros(64, 256, 4, device="cuda"))
    model.train()"""
_NEXT = """\
try:
    batch = next(batches)
except StopIteration:
    batches = iter(loader)
    batch = next(batches)"""
_NEW_BATCH = "torch.randn(8, 256, 4)"
_LOOPS_WITH_INDEX = ("enumerate", "range", "epochs", "next", "generator")


@dataclass
class _Parts:
    """The statements of a script, by where they go."""

    step: str = "step"
    """The expression for the number of steps done."""
    set_up: list[str] = field(default_factory=list)
    before_loop: list[str] = field(default_factory=list)
    before_forward: list[str] = field(default_factory=list)
    forward: list[str] = field(default_factory=lambda: ["out = model(x)", "loss = out.square().mean()"])
    update: list[str] = field(default_factory=list)
    count: list[str] = field(default_factory=list)
    after_step: list[str] = field(default_factory=list)
    after_epoch: list[str] = field(default_factory=list)
    after_loop: list[str] = field(default_factory=list)


def source_of(recipe: Recipe) -> str:
    parts = _Parts()
    for add in (_add_loader, _add_counter, _add_schedule, _add_techniques, _add_pile):
        add(recipe, parts)
    loop = _loop(recipe, parts)
    run = [*parts.before_loop, loop, *parts.after_loop]
    if recipe.scope != "module" and recipe.counter == "global":
        run.insert(0, "global global_step")
    if recipe.scope == "function":
        run = [_block("def main():", *run), "main()"]
    elif recipe.scope == "class":
        run = [_block("class Trainer:", _block("def fit(self):", *run)), "Trainer().fit()"]
    body = "checkpoint(self.body, x, use_reentrant=False)" if "checkpointing" in recipe.techniques else "self.body(x)"
    return "\n".join([_START.format(body=body, optimizer=recipe.optimizer), *parts.set_up, "", *run, ""])


def passes_of(recipe: Recipe) -> int | None:
    """How often the script goes through its loader, if it has one."""
    return None if recipe.loader == "none" else 1 if recipe.loop == "enumerate" else recipe.epochs


def _block(head: str, *statements: str) -> str:
    return "\n".join([head, *(textwrap.indent(each, "    ") for each in statements)])


def _add_loader(recipe: Recipe, parts: _Parts) -> None:
    samples = 8 * (recipe.steps if recipe.loop == "enumerate" else recipe.batches)
    if recipe.loader == "fixed":
        parts.set_up.append(f"loader = DataLoader(torch.zeros({samples}, 256, 4), 8)")
    elif recipe.loader == "stream":
        parts.set_up.append(_STREAM.format(samples=samples))
    elif recipe.loader != "none":
        parts.set_up.append(_VARYING.format(samples=samples, shuffle=recipe.loader == "shuffled"))


def _add_counter(recipe: Recipe, parts: _Parts) -> None:
    if recipe.counter == "index" and recipe.loop in _LOOPS_WITH_INDEX:
        parts.step = f"(epoch * {recipe.batches} + index)" if recipe.loop == "epochs" else "index"
        return
    if recipe.counter == "scheduler":
        parts.step = "scheduler.last_epoch"
        parts.set_up.append("scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 50))")
        parts.count.append("scheduler.step()")
        return
    if recipe.counter == "global":
        parts.step = "global_step"
        parts.set_up.append("global_step = 0")
    elif recipe.counter == "dict":
        parts.step = 'state["step"]'
        parts.set_up.append('state = {"step": 0}')
    elif recipe.counter == "attribute" and recipe.scope != "class":
        parts.step = "state.step"
        parts.set_up.append("state = types.SimpleNamespace(step=0)")
    else:
        parts.step = "self.step" if recipe.counter == "attribute" else "step"
        parts.before_loop.append(f"{parts.step} = 0")
    parts.count.append(f"{parts.step} += 1")


def _add_schedule(recipe: Recipe, parts: _Parts) -> None:
    step, turn, period = parts.step, recipe.turn, recipe.period
    if recipe.schedule == "warm_up":
        parts.before_forward.append(f"x = x[:, : min(256, 16 + 16 * ({step} * 15 // {turn}))]")
    elif recipe.schedule == "table":
        parts.set_up.append(f"LENGTHS = {{0: 32, {turn // 2}: 64, {turn}: 256, {turn + 15}: 48}}")
        parts.before_forward += [_block(f"if {step} in LENGTHS:", f"length = LENGTHS[{step}]"), "x = x[:, :length]"]
    elif recipe.schedule == "evaluation":
        parts.set_up.append(_EVALUATE)
        parts.after_step.append(_block(f"if ({step} + 1) % {period} == 0:", "evaluate()"))
    elif recipe.schedule == "extra_loss":
        extra = "loss = loss + model(torch.cat([x, x])).abs().mean()"
        parts.forward.append(_block(f"if {step} % {period} == {period - 1}:", extra))
    elif recipe.schedule == "unfreezing":
        parts.set_up.append("model.body.requires_grad_(False)")
        parts.before_forward.append(_block(f"if {step} == {turn}:", "model.body.requires_grad_(True)"))
    elif recipe.schedule == "peak":
        parts.before_forward.append(_block(f"if {turn} <= {step} < {turn + 1 + period % 9}:", "x = x.repeat(3, 1, 1)"))


def _add_techniques(recipe: Recipe, parts: _Parts) -> None:
    used = recipe.techniques
    if "two_models" in used:
        parts.set_up.append("teacher = copy.deepcopy(model).requires_grad_(False).eval()")
        parts.forward.insert(0, _block("with torch.no_grad():", "target = teacher(x)"))
        parts.forward.append("loss = loss + (out - target).abs().mean()")
    if "hooks" in used:
        hook = "lambda module, inputs, output: features.update(body=output)"
        parts.set_up += ["features = {}", f"model.body.register_forward_hook({hook})"]
        parts.forward.append('loss = loss + features["body"].abs().mean()')
    if "autocast" in used or "scaler" in used:
        dtype = "float16" if "scaler" in used else "bfloat16"
        parts.forward = [_block(f'with torch.autocast("cuda", torch.{dtype}):', *parts.forward)]
    backward, update = "loss.backward()", ["optimizer.step()", "optimizer.zero_grad()"]
    clip = ["nn.utils.clip_grad_norm_(model.parameters(), 1.0)"] if "clipping" in used else []
    if "scaler" in used:
        parts.set_up.append("scaler = torch.amp.GradScaler()")
        backward, update[:1] = "scaler.scale(loss).backward()", ["scaler.step(optimizer)", "scaler.update()"]
        clip = ["scaler.unscale_(optimizer)", *clip] if clip else []
    if "accumulation" in used:
        parts.update = [backward, _block(f"if ({parts.step} + 1) % 4 == 0:", *clip, *update)]
    else:
        parts.update = [backward, *clip, *update]


def _add_pile(recipe: Recipe, parts: _Parts) -> None:
    if recipe.pile == "none":
        return
    parts.before_loop.append(
        f"pile = collections.deque(maxlen={recipe.period})" if recipe.pile == "deque" else "pile = []"
    )
    kept = {"losses": "loss", "outputs": "out.detach()", "deque": "out.detach()"}.get(recipe.pile)
    parts.update.append(f"pile.append({kept or 'out.detach().flatten(0, 1)'})")
    if recipe.pile == "cat":
        parts.after_loop.append("everything = torch.cat(pile)")
    elif recipe.pile == "emptied":
        empty = ["spread = torch.cat(pile).std()", "pile.clear()"]
        if recipe.loop in ("epochs", "epochs_until"):
            parts.after_epoch += empty
        else:
            parts.update.append(_block(f"if ({parts.step} + 1) % {recipe.batches} == 0:", *empty))


def _loop(recipe: Recipe, parts: _Parts) -> str:
    """Returns the loop, and adds to `parts` what it needs set up."""
    steps, step, has_loader = recipe.steps, parts.step, recipe.loader != "none"
    body = ["x = batch.cuda()", *parts.before_forward, *parts.forward, *parts.update, *parts.after_step, *parts.count]
    new_batch = f"batch = {_NEW_BATCH}"

    def one_pass(batches: int, *statements: str) -> str:
        if not has_loader:
            return _block(f"for index in range({batches}):", new_batch, *statements)
        counts = recipe.loop == "enumerate" or recipe.counter == "index"
        numbered = "(each for each in enumerate(loader))" if recipe.hides_enumerate else "enumerate(loader)"
        return _block(f"for index, batch in {numbered}:" if counts else "for batch in loader:", *statements)

    if recipe.loop == "enumerate":
        return one_pass(steps, *body)
    if recipe.loop == "epochs":
        return _block(f"for epoch in range({recipe.epochs}):", one_pass(recipe.batches, *body), *parts.after_epoch)
    if recipe.loop == "epochs_until":
        stop = _block(f"if {step} >= {steps}:", "break")
        return _block(f"while {step} < {steps}:", one_pass(recipe.batches, *body, stop), *parts.after_epoch)
    if recipe.loop == "next" and has_loader:
        parts.before_loop.append("batches = iter(loader)")
        return _block(f"for index in range({steps}):", _NEXT, *body)
    if has_loader or recipe.loop in ("next", "generator"):
        parts.set_up.append(_FOREVER.format("yield from loader" if has_loader else f"yield {_NEW_BATCH}"))
        if recipe.loop == "generator" and recipe.counter == "index":
            return _block(
                "for index, batch in enumerate(forever()):", *body, _block(f"if index == {steps - 1}:", "break")
            )
        if recipe.loop == "generator":
            return _block("for batch in forever():", *body, _block(f"if {step} >= {steps}:", "break"))
        parts.before_loop.append("batches = forever()")
        new_batch = "batch = next(batches)"
    return _block(
        f"while {step} < {steps}:" if recipe.loop == "while" else f"for index in range({steps}):", new_batch, *body
    )
