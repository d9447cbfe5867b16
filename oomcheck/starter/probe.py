"""The process that looks at a model. It reads its request from a file, and puts its answer there."""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from oomcheck import chatter
from oomcheck.errors import InputError


def main(exchange: str) -> None:
    chatter.silence()
    Path(exchange).write_text(json.dumps(_answer(json.loads(Path(exchange).read_text()))))
    sys.stdout.flush()
    os._exit(0)  # a thread that the model's code started must not keep the process alive


def _answer(request: dict[str, Any]) -> dict[str, Any]:
    try:
        if request["key"] == "huggingface":
            from oomcheck.starter.hub import sketch_hub_model

            return {"sketch": asdict(sketch_hub_model(request["source"], request["args"], request["task"]))}
        from oomcheck.starter.factory import sketch_factory

        return {"sketch": asdict(sketch_factory(request["source"], request["args"]))}
    except InputError as error:
        return {"problem": error.problem, "remedy": error.remedy}
    except ModuleNotFoundError as error:
        problem = f"{request['source']} imports `{error.name}`, which is not installed"
        return {"problem": problem, "remedy": "Run oomcheck in the environment that you train in."}
    except Exception as error:
        return {"raised": f"raised {type(error).__name__}: {error}"}
