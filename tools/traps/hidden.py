"""Work that a tracer could miss: caught errors, threads, TorchScript and garbage."""

import contextlib
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from tools.traps.base import Net, attend, trap


@trap()
class CaughtJson(Net):
    def then(self, h: Tensor) -> Tensor:
        try:
            json.dumps({"length": h.shape[1]})
            return attend(h)
        except Exception:
            return h


@trap()
class Suppressed(Net):
    def then(self, h: Tensor) -> Tensor:
        with contextlib.suppress(TypeError):
            json.dumps(list(h.shape))
            h = attend(h)
        return h


@trap()
class OwnErrorIsNoDoubt(Net):
    def then(self, h: Tensor) -> Tensor:
        try:
            return {}["fused"](h)
        except KeyError:
            return attend(h)


@trap()
class JoinedThread(Net):
    def then(self, h: Tensor) -> Tensor:
        thread = threading.Thread(target=lambda: attend(h.detach()))
        thread.start()
        thread.join()
        return h


@trap()
class ThreadPool(Net):
    def prepare(self) -> None:
        self.pool = ThreadPoolExecutor(1)

    def then(self, h: Tensor) -> Tensor:
        return self.pool.submit(attend, h).result()


@trap()
class ThreadThatOnlyLogs(Net):
    def then(self, h: Tensor) -> Tensor:
        threading.Thread(target=lambda: json.dumps([1])).start()
        return h


class Attend(nn.Module):
    def forward(self, h: Tensor) -> Tensor:
        return (h @ h.transpose(1, 2)).softmax(-1)


@trap(expected="doubt")
class ScriptedModule(Net):
    def prepare(self) -> None:
        self.scripted = torch.jit.script(Attend())

    def then(self, h: Tensor) -> Tensor:
        return self.scripted(h)


@trap()
class ScriptedWithoutGradients(Net):
    def prepare(self) -> None:
        self.scripted = torch.jit.script(Attend())

    def then(self, h: Tensor) -> Tensor:
        with torch.no_grad():
            weights = self.scripted(h)
        return weights @ h


@trap(30, "doubt")
class CycleThroughAnError(Net):
    def then(self, h: Tensor) -> Tensor:
        scores = h.detach() @ h.detach().mT
        try:
            raise ValueError(scores.shape)
        except ValueError as error:
            kept = error
        return h if kept else scores


@trap(8)
class CycleThatIsCollected(Net):
    def then(self, h: Tensor) -> Tensor:
        gc.collect()
        tree = {"scores": h.detach() @ h.detach().mT}
        tree["root"] = tree
        return h
