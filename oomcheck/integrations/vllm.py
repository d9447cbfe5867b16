"""vLLM keeps its weights and its cache in an engine of its own, which cannot be traced. The job goes on without it."""

from types import SimpleNamespace
from typing import Any

from oomcheck.errors import TraceError
from oomcheck.guesses import doubt
from oomcheck.meta.call_sites import current_line
from oomcheck.patching import patch_on_import
from oomcheck.tracing.annotator import annotator

_DEFAULT_TOKENS = 16
"""The default of `SamplingParams.max_tokens`."""


class _Anything:
    """Stands for the engine's inner parts, through which trainers send it new weights."""

    def __getattr__(self, name: str) -> "_Anything":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> "_Anything":
        return self


class Engine(_Anything):
    """Takes the place of `vllm.LLM`. Every completion is as long as it may be."""

    def __init__(self, *args: Any, gpu_memory_utilization: float | None = None, **options: Any) -> None:
        share = "most" if gpu_memory_utilization is None else f"{gpu_memory_utilization:.0%}"
        annotator().guess(
            doubt(
                f"The code at {current_line()} hands generation to vLLM, whose memory is not counted and whose "
                f"`gpu_memory_utilization` lets it take {share} of the card that it runs on.",
                "Run vLLM as a server on another card.",
                line=current_line(),
            )
        )

    def generate(self, prompts: Any, sampling_params: Any = None, *args: Any, **options: Any) -> list[Any]:
        length = getattr(sampling_params, "max_tokens", None) or _DEFAULT_TOKENS
        return [
            SimpleNamespace(
                prompt_token_ids=prompt.get("prompt_token_ids", [0]) if isinstance(prompt, dict) else [0],
                outputs=[_completion(length) for _ in range(getattr(sampling_params, "n", 1))],
            )
            for prompt in (prompts if isinstance(prompts, list) else [prompts])
        ]

    chat = generate


def _completion(length: int) -> SimpleNamespace:
    chances = [{0: SimpleNamespace(logprob=0.0, rank=1)}] * length
    return SimpleNamespace(text=" a" * length, token_ids=[0] * length, logprobs=chances, finish_reason="length")


def _refuse_server(*args: Any, **kwargs: Any) -> None:
    raise TraceError(
        "The script hands generation to a vLLM server, whose answers cannot be traced.",
        "Check it with `use_vllm=False`, which generates on the training card.",
    )


def install() -> None:
    patch_on_import("vllm", "LLM", Engine)
    patch_on_import("trl.generation.vllm_client", "VLLMClient.__init__", _refuse_server)
