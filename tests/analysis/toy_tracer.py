"""A hand-built tracer for a stack of layers, so that the analysis can be tested without torch.

`model.args` describe the job, in bytes. A position is one sample times one unit of the first dim, if there is one.
"""

from oomcheck.errors import TraceError
from oomcheck.guesses import doubt, stated
from oomcheck.trace.format import Action, Allocation, Certainty, Program, Survivor, Trace
from oomcheck.trace.labels import Category, Phase
from oomcheck.trace.schedule import TRAINING_KINDS, ScheduledStep, StepKind

KIB, MIB = 2**10, 2**20
DEFAULTS = {
    "layers": 4,
    "weights": 20 * MIB,  # of each layer
    "width": 64 * KIB,  # of each layer's activation, for each position
    "output": 16 * KIB,
    "square": 0,  # for each position and each unit of length
    "loss": 16 * KIB,
    "fixed_loss": 0,
    "scratch": 0,
    "certainty": "ELASTIC",
    "spread": 1.0,
    "stream": 0,
    "doubts": [],
    "pinned": False,
    "refuses_batch": 0,
}


class Builder:
    def __init__(self, settings, shape):
        self.settings, self.shape, self.job = settings, shape, {**DEFAULTS, **settings.model.args}
        self.nodes = []
        self.dim = next(iter(settings.dims), None)
        self.batch = self.node("symbol", "batch")
        self.length = self.node("symbol", self.dim) if self.dim else self.const(1)
        self.positions = self.node("mul", self.batch, self.length)
        sharded = settings.distributed and settings.distributed.strategy != "ddp"
        self.weights = self.const(self.job["weights"] // (settings.distributed.world_size if sharded else 1))
        self.layers = [f"layers.{index}" for index in range(self.job["layers"])]
        self.begin()

    def node(self, *node):
        if node not in self.nodes:
            self.nodes.append(node)
        return self.nodes.index(node)

    def const(self, value):
        return self.node("const", value)

    def each(self, size):
        halved = self.settings.training.precision != "fp32"
        return self.node("mul", self.positions, self.const(size // 2 if halved else size))

    def begin(self):
        self.tensors, self.events, self.earlier, self.survivors = [], [], [], []

    def end(self):
        program = Program(self.tensors, self.events, self.earlier, self.survivors)
        self.begin()
        return program

    def new(self, size, category, phase, module="", keep=None, transient=False, **more):
        shape = (self.batch, self.length) if category in ("activations", "loss") else ()
        self.tensors.append(
            Allocation(
                size, Category(category), Phase(phase), module, f"make_{category}", "toy.py:7", shape, "f32", **more
            )
        )
        index = len(self.tensors) - 1
        self.events.append((Action.ALLOCATE, index))
        if keep:
            self.survivors.append(Survivor(index, keep, transient))
        return index

    def free(self, *indices):
        self.events += [(Action.FREE, index) for index in indices]

    def free_earlier(self, name):
        self.earlier.append(name)
        self.events.append((Action.FREE_EARLIER, len(self.earlier) - 1))

    def setup(self):
        for layer in self.layers:
            self.new(self.weights, "parameters", "setup", layer, keep=layer)
        return self.end()

    def step(self, cycle, kind):
        job, training = self.job, self.settings.training
        has_gradients = training.gradient_accumulation > 1 and kind != "first"
        saved = []
        for layer in self.layers:
            saved.append(self.new(self.each(job["width"]), "activations", "forward", layer))
            if training.gradient_checkpointing and len(saved) > 1:
                self.free(saved.pop(0))
        saved.append(self.new(self.node("mul", self.each(job["square"]), self.length), "activations", "forward"))
        inexact = {"certainty": Certainty[job["certainty"]], "spread": job["spread"], "stream": job["stream"]}
        if job["scratch"]:
            self.free(self.new(self.const(job["scratch"]), "workspace", "forward", **inexact))
        kept = training.keep_output == "until_next_forward"
        output = self.new(self.each(job["output"]), "activations", "forward", "head", "output" if kept else None, True)
        self.free_earlier("output")
        size = self.node("add", self.each(job["loss"]), self.const(job["fixed_loss"]))
        loss = self.new(size, "loss", "loss", note="The buffer grows with the square of the classes.")
        self.free(*([] if kept else [output]))
        self.free(loss)
        gradients = []
        for layer in [] if has_gradients else self.layers:
            gradients.append(
                self.new(self.weights, "gradients", "backward", layer, f"{layer}.grad" * (kind != "update"))
            )
        self.free(*saved)
        if kind == "update":
            self.update(cycle, gradients)
        return self.end()

    def update(self, cycle, gradients):
        for layer in [] if cycle else self.layers * 2:
            self.new(self.weights, "optimizer", "optimizer", layer, keep=f"{layer}.state")
        if not self.settings.optimizer.args.get("fused"):
            self.free(*[self.new(self.weights, "optimizer", "optimizer", layer) for layer in self.layers])
        self.free(*gradients)
        for layer in [] if gradients else self.layers:
            self.free_earlier(f"{layer}.grad")

    def evaluate(self):
        self.free(self.new(self.each(self.job["width"]), "activations", "evaluation", self.layers[0]))
        if self.settings.evaluation.keep_outputs:
            longest = self.node("symbol", f"kept.{self.dim}")
            size = self.node("mul", self.node("symbol", "kept.rows"), longest, self.const(self.job["output"]))
            self.new(size, "other", "evaluation", keep="kept")
            self.free_earlier("kept")
        return self.end()

    def trace(self):
        job, accumulates = self.job, self.settings.training.gradient_accumulation > 1
        programs, schedule = [], []

        def add(kind, program, start=0):
            schedule.append(ScheduledStep(kind, len(programs), start))
            programs.append(program)

        add(StepKind.SETUP, self.setup())
        for cycle in range(2):
            for kind in TRAINING_KINDS if accumulates else (StepKind.UPDATE,):
                add(kind, self.step(cycle, kind), cycle)
        if self.settings.evaluation:
            add(StepKind.FIRST_EVALUATION, self.evaluate())
            add(StepKind.NEXT_EVALUATION, self.evaluate())
            self.free_earlier("kept")
            add(StepKind.END_OF_EVALUATION, self.end())
        guards = [self.node("eq" if self.shape["batch"] == 1 else "ne", self.batch, self.const(1))]
        if job["pinned"]:
            guards.append(self.node("eq", self.length, self.const(self.shape[self.dim])))
        parameters = job["layers"] * job["weights"] // 4
        return Trace(
            nodes=self.nodes,
            guards=guards,
            example=dict(self.shape),
            pinned=[self.dim] if job["pinned"] else [],
            programs=programs,
            schedule=schedule,
            guesses=[stated("The model is a toy."), *(doubt(what, "") for what in job["doubts"])],
            parameters=parameters,
            trainable_parameters=parameters,
            repeated_blocks=["Layer"],
            versions={"toy": "1"},
        )


def trace_job(settings, gpu, shape):
    if shape["batch"] == settings.model.args.get("refuses_batch"):
        raise TraceError("toy.py:3 cannot take this batch.", "Use another.")
    return Builder(settings, shape).trace()
