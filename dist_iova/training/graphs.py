"""Replays a phase as CUDA graphs, one for each stretch between its collectives."""

import gc
import warnings
from collections.abc import Callable
from contextlib import ExitStack

import torch

from dist_iova.config import TrainSettings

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
        # NCCL's watchdog and the streaming feed use CUDA from other threads meanwhile.
        self._capture.enter_context(
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        )

    def _end_graph(self, recording: list[Work]) -> None:
        self._capture.close()
        recording[-1]()  # capturing has executed nothing


def graphs_for(train: TrainSettings, fused: bool) -> Graphs | None:
    """Only the fused kernels have shapes that do not depend on the rows, and so can be captured."""
    return Graphs() if fused and (train.device, train.kernels) == ("cuda", "triton") else None
