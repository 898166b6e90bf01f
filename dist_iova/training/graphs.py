"""Replays a phase as CUDA graphs, one for each stretch between its collectives."""

import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from dist_iova.config import TrainSettings
from dist_iova.errors import DistIovaError
from dist_iova.models.base import Model
from dist_iova.ops.layers import Catalogue
from dist_iova.ops.noise import Stream

Work = Callable[[], None]


class Graphs:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._capture = ExitStack()
        self._recording: list[Work] | None = None

    def replayed(self, work: Work) -> Work:
        """The first call runs `work`, which compiles its kernels, and the second records it. Each call is one step."""
        warm, recorded = False, list[Work]()

        def call() -> None:
            nonlocal warm
            if recorded:
                for stretch in recorded:
                    stretch()
            elif warm:
                self._record(work, recorded)
            else:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    work()
                torch.cuda.current_stream().wait_stream(self._stream)
                warm = True

        return call

    def outside(self, collective: Work) -> None:
        """Run `collective` between two graphs, now and at each replay. A captured one can hang NCCL's shutdown."""
        if self._recording is None:
            collective()
            return
        self._end_graph(self._recording)
        collective()
        self._recording.append(collective)
        self._begin_graph(self._recording)

    def _record(self, work: Work, into: list[Work]) -> None:
        self._recording = into
        # Destroying an earlier trainer's graph would end the capture (pytorch#161037).
        collecting = gc.isenabled()
        gc.disable()
        # A capture must end on the thread that began it, and a collective may come during the backward pass.
        with (
            ExitStack() as stack,
            torch.autograd.set_multithreading_enabled(False),
            warnings.catch_warnings(),
            self._capture,
        ):
            stack.callback(gc.enable if collecting else gc.disable)
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")  # between two collectives
            self._begin_graph(into)
            work()
            self._end_graph(into)
        self._recording = None

    def _begin_graph(self, recording: list[Work]) -> None:
        graph = torch.cuda.CUDAGraph()
        recording.append(graph.replay)
        # NCCL's watchdog and the streaming loader use CUDA from other threads meanwhile.
        self._capture.enter_context(
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        )

    def _end_graph(self, recording: list[Work]) -> None:
        self._capture.close()
        recording[-1]()  # capturing has executed nothing


def graphs_for(train: TrainSettings, model: Model) -> Graphs | None:
    """Only the fused kernels have shapes that do not depend on the rows, and so can be captured."""
    if not (train.cuda_graphs and model.fused and (train.device, train.kernels) == ("cuda", "triton")):
        return None
    if not torch.equal(_random_walk(model.catalogue, Graphs()), _random_walk(model.catalogue, None)):
        raise DistIovaError(
            f"A replayed CUDA graph differs from the steps that it recorded, on {model.catalogue.device}. "
            "Please report this; train.cuda_graphs=false trains without graphs."
        )
    return Graphs()


def _random_walk(catalogue: Catalogue, graphs: Graphs | None) -> Tensor:
    """Returns the end of four steps that each draw new noise, in two stretches."""
    keys = torch.arange(16, device=catalogue.device)
    stream, position = Stream.named(0, "check", keys.new_zeros(())), torch.zeros(16, 16, device=catalogue.device)

    def advance() -> None:
        stream.step.add_(1)

    def work() -> None:
        noise = catalogue.ops.uniform(stream, keys, 16)
        graphs.outside(advance) if graphs else advance()
        position.add_(noise)

    step = graphs.replayed(work) if graphs else work
    for _ in range(4):
        step()
    return position
