"""Runs torch's CUDA code on the emulator, so that the engines' CUDA classes can be tested.

After `emulate_torch_cuda()`, every tensor of the process reports that it is on cuda:0, and allrail
runs its kernels on it. torch computes on the host, after it has waited for the current stream.
"""

import ctypes
from contextlib import contextmanager, nullcontext
from ctypes import CFUNCTYPE, POINTER, PYFUNCTYPE, byref, c_int, c_int64, c_void_p, py_object
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from harness import cuda

DEVICE = torch.device("cuda:0")
_EXPORT_SIGNATURE = c_int, py_object, POINTER(cuda._DLTensor)
_get_capsule_pointer = PYFUNCTYPE(c_void_p, py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_HOST_API = (c_void_p * 7).from_address(
    _get_capsule_pointer(torch.Tensor.__dlpack_c_exchange_api__, cuda._API_NAME)
)
_exported_tensors = []  # Never freed, because a kernel may still use them.
_capturing_graphs = []


@CFUNCTYPE(*_EXPORT_SIGNATURE)
def _export_gpu_tensor(tensor, out):
    _exported_tensors.append(tensor)
    result = PYFUNCTYPE(*_EXPORT_SIGNATURE)(_HOST_API[5])(tensor, out)
    out[0].device[:] = 2, 0
    return result


_GPU_API = (c_void_p * 7)(*cuda._API)
_GPU_API[5] = ctypes.cast(_export_gpu_tensor, c_void_p)


class Event:
    def __init__(self, **options):
        self._handle = cuda.create_handle("EventCreateWithFlags", 2)

    def record(self, stream=None):
        cuda.call_runtime("EventRecord", self._handle, (stream or _get_current_stream()).handle)
        return self

    def wait(self, stream=None):
        stream = stream or _get_current_stream()
        cuda.call_runtime("StreamWaitEvent", stream.handle, self._handle, 0)

    def query(self):
        return cuda._runtime[0].cudaEventQuery(self._handle) == 0

    def synchronize(self):
        self.wait(stream := Stream())
        stream.synchronize()


class Stream:
    device = DEVICE

    def __init__(self, device=None, priority=0, *, handle=None):
        self.handle = cuda.create_stream() if handle is None else handle

    def wait_stream(self, other):
        cuda.wait_for_stream(self.handle, other.handle)

    def wait_event(self, event):
        event.wait(self)

    def record_event(self):
        return Event().record(self)

    def synchronize(self):
        cuda.call_runtime("StreamSynchronize", self.handle)


def _get_current_stream(device=None):
    return Stream(handle=cuda.get_current_stream())


class Graph:
    """The emulator cannot run torch's operators, so each of them splits the capture."""

    def __init__(self):
        self._steps = []

    def begin_capture(self):
        cuda.call_runtime("StreamBeginCapture", cuda.get_current_stream(), 0)

    def end_capture(self):
        cuda.call_runtime("StreamEndCapture", cuda.get_current_stream(), byref(graph := c_void_p()))
        instance = cuda.create_handle("GraphInstantiate", graph, c_int64(0))
        self._steps.append(
            lambda: cuda.call_runtime("GraphLaunch", instance, cuda.get_current_stream())
        )

    def add_operator(self, run_operator, outputs):
        def replay_operator():
            for output, value in zip(outputs, tree_leaves(run_operator()), strict=True):
                output.copy_(value)

        self.end_capture()
        self._steps.append(replay_operator)
        self.begin_capture()

    def replay(self):
        for step in self._steps:
            step()


@contextmanager
def _capture_graph(graph, stream=None):
    with cuda.use_stream((stream or Stream()).handle):
        graph.begin_capture()
        _capturing_graphs.append(graph)
        try:
            yield
        finally:
            _capturing_graphs.pop().end_capture()


class _StreamOrderMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        if operator.namespace != "aten":
            with self:
                keys = torch.DispatchKeySet(torch.DispatchKey.CUDA)
                return operator.redispatch(keys, *arguments, **keywords)
        run_operator = partial(operator, *arguments, **keywords)
        if operator.is_view:
            return run_operator()
        if "empty" in operator.name():
            # A capture runs each operator to allocate its output, and an index must be in range.
            return run_operator().zero_() if _capturing_graphs else run_operator()
        if not _capturing_graphs:
            cuda.synchronize_stream()
            return run_operator()
        result = arguments[0] if operator._schema.is_mutable else run_operator()
        outputs = tree_leaves(result)
        assert all(map(torch.is_tensor, outputs)), f"{operator} synchronizes during a capture"
        _capturing_graphs[-1].add_operator(run_operator, outputs)
        return result


class _HostAllocationMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        if function is torch.Tensor.tolist:
            cuda.synchronize_stream()
        return function(*arguments, **keywords)


def emulate_torch_cuda():
    """Call once, on a rank's main thread, after the imports. It cannot be undone."""
    cuda.select_runtime("emulated")
    tensor_attributes = {
        "__dlpack_c_exchange_api__": cuda._new_capsule(_GPU_API, cuda._API_NAME, None),
        "device": DEVICE,
        "is_cpu": False,
        "is_cuda": True,
        "record_stream": lambda tensor, stream: None,
    }
    cuda_attributes = {
        "CUDAGraph": Graph,
        "Event": Event,
        "Stream": Stream,
        "current_device": lambda: 0,
        "current_stream": _get_current_stream,
        "device": lambda device: nullcontext(),
        "device_count": lambda: 1,
        "graph": _capture_graph,
        "is_current_stream_capturing": lambda: bool(_capturing_graphs),
        "is_initialized": lambda: True,
        "set_device": lambda device: None,
        "stream": lambda stream: cuda.use_stream(stream.handle),
    }
    for target, attributes in ((torch.Tensor, tensor_attributes), (torch.cuda, cuda_attributes)):
        for name, value in attributes.items():
            setattr(target, name, value)
    create_future = torch.futures.Future.__init__
    torch.futures.Future.__init__ = lambda future, devices=None: create_future(future)
    _HostAllocationMode().__enter__()
    _StreamOrderMode().__enter__()
