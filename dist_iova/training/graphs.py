"""Replays the stretches of a step as CUDA graphs."""

from collections.abc import Callable

import torch

from dist_iova.config import TrainSettings

Work = Callable[[], None]


class Graphs:
    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()

    def replayed(self, work: Work) -> Work:
        """The first call runs `work`, which compiles its kernels. The second captures it; from then on it is replayed.

        Capturing executes nothing, so each call is exactly one step.
        """
        warm = False
        graph: torch.cuda.CUDAGraph | None = None

        def call() -> None:
            nonlocal warm, graph
            if not warm:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    work()
                torch.cuda.current_stream().wait_stream(self._stream)
                warm = True
                return
            if graph is None:
                graph = torch.cuda.CUDAGraph()
                # NCCL's watchdog and the streaming feed use CUDA from other threads meanwhile.
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    work()
            graph.replay()

        return call


def graphs_for(train: TrainSettings) -> Graphs | None:
    """The plain operations and the sampled head have shapes that depend on the rows, so they cannot be captured."""
    return Graphs() if (train.device, train.kernels, train.head) == ("cuda", "triton", "exact") else None
