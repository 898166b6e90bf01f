"""A stand-in for CUDA graphs on the CPU.

Like a real graph, a replay runs none of the step's Python: it repeats the recorded torch operations and Triton
launches on the recorded tensors, with the recorded scalars. Reading a tensor's value while recording is an error.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import Mock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction

from dist_iova.training import loop
from dist_iova.training.graphs import Graphs

_WAITS_FOR_THE_DEVICE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Recorder(TorchDispatchMode):
    """On throughout, because the backward pass would undo a change of mode that was made inside it."""

    graph = None

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if _Recorder.graph:
            assert not _WAITS_FOR_THE_DEVICE & set(operation.tags), f"{operation} cannot be captured"
            assert operation.namespace == "aten", f"{operation} must stay outside the graph"
            if not operation.is_view:
                _Recorder.graph.calls.append((operation, args, kwargs or {}, tree_leaves(result)))
        return result


class RecordedGraph:
    replays = 0

    def __init__(self):
        self.calls = []
        self.ran_while_recording = True

    @torch.no_grad()
    def replay(self):
        if self.ran_while_recording:
            self.ran_while_recording = False
            return
        RecordedGraph.replays += 1
        for operation, args, kwargs, outputs in self.calls:
            for recorded, fresh in zip(outputs, tree_leaves(operation(*args, **kwargs)), strict=False):
                if recorded is not None:
                    recorded.data.copy_(fresh)


@contextmanager
def _record(graph, *_, **__):
    launch = InterpretedFunction.run

    def recording_launch(*args, **kwargs):
        graph.calls.append((launch, args, kwargs, []))
        with _disable_current_modes():
            launch(*args, **kwargs)

    with patch.object(InterpretedFunction, "run", recording_launch), patch.object(_Recorder, "graph", graph):
        yield


@contextmanager
def recorded_graphs():
    cuda = {"Stream": Mock, "current_stream": Mock, "graph_pool_handle": Mock, "stream": nullcontext}
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(torch.cuda, CUDAGraph=RecordedGraph, graph=_record, **cuda))
        stack.enter_context(patch.object(loop, "graphs_for", lambda train, fused: Graphs()))
        stack.enter_context(_Recorder())
        yield
