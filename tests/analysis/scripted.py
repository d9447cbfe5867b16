"""A tracer for a real worker that needs no torch: it calls the user's factory, which returns the toy's arguments."""

from analysis import toy_tracer

from oomcheck.config.references import resolve


def trace_job(settings, gpu, shape, isolation):
    return isolation.run(lambda: _one_pass(settings, gpu, shape))


def _one_pass(settings, gpu, shape):
    args = resolve(settings.model.factory, "model.factory")(**settings.model.args)
    model = settings.model.model_copy(update={"args": args or {}})
    return toy_tracer.trace_job(settings.model_copy(update={"model": model}), gpu, shape)


def write_job(folder, code, name="job.yaml", more=""):
    """A config beside a `net.py` with this code, which defines `build`."""
    (folder / "net.py").write_text(code)
    (folder / name).write_text(
        "model: {factory: 'net.py:build'}\nbatch_size: 8\ndims: {frames: 64}\ninputs: {x: {shape: [batch, frames]}}\n"
        f"gpu: {{name: a100-80gb, memory: 1GiB, overhead: 0MiB}}\n{more}"
    )
    return folder / name


ENTRY = f"{__name__}:trace_job"
