"""What the tests of the tracer run in another process."""

import os
import warnings

from oomcheck.config import load_config
from oomcheck.config.settings import GpuSettings
from oomcheck.errors import TraceError
from oomcheck.forks import Isolation
from oomcheck.gpus import resolve_gpu
from oomcheck.trace.evaluate import Expressions
from oomcheck.trace.format import Action
from oomcheck.trace.schedule import StepKind
from oomcheck.worker.preload import import_libraries


class Preloading(Isolation):
    def preload(self, modules, files):
        import_libraries(modules)


def card(name="a100-80gb"):
    return resolve_gpu(GpuSettings(name=name))


def tracer_module():
    os.environ.update(HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")

    from tools.operators import tracing

    return tracing


def shape_of(batch, **dims):
    """Every sample but the first is one shorter."""
    shape = {"batch": batch}
    for name, length in dims.items():
        shape |= {name: length, f"{name}.total": batch * (length - 1) + 1, f"{name}.padded": int(batch > 1)}
    return shape


def trace(config, shape, symbolic=True):
    settings = load_config({"batch_size": 2, "gpu": "a100-80gb", **config}).settings
    try:
        tracer_module()
        from oomcheck.model_script.traced import trace_job

        return trace_job(settings, card(settings.gpu.name), shape, Preloading(), symbolic=symbolic)
    except TraceError as error:
        return f"{error.reason} {error.remedy}"


def holds(trace, shape):
    return all(Expressions(trace.nodes, trace.guards).at(shape))


def sizes(trace, program, shape):
    """The bytes that a program takes and, negated, gives back, in order."""
    values = Expressions(trace.nodes, [tensor.size for tensor in program.tensors]).at(shape)
    signs = {Action.ALLOCATE: 1, Action.FREE: -1}
    return [
        signs[action] * values[operand] for action, operand in program.events if action in signs and values[operand]
    ]


def allocations(name, gpu="a100-80gb"):
    """The bytes of each allocation of a function in `snippets`, and the trace."""
    from tracing import snippets

    traced = tracer_module().trace_function(getattr(snippets, name), card(gpu), {"batch": 8})
    return [size for size in sizes(traced, traced.program(StepKind.UPDATE), traced.example) if size > 0], traced


def operator_peaks(variants):
    """Predicted and recorded, for each variant."""
    from tools.operators import answers, check

    tracer_module()
    warnings.simplefilter("ignore")
    predicted, recorded = check.predict(variants, verbose=True), answers.load()
    return {name: (answers.peak(predicted[name]), answers.peak(recorded[name])) for name in variants}


def self_check(version, broken):
    from oomcheck.tracing import self_check

    tracer_module().install.for_tracing()
    try:
        return [self_check.warnings_for(version, card(name), symbolic=not broken) for name in ("t4", "h100")]
    except TraceError as error:
        return error.reason
