"""CUDA without torch, on a GPU or on the emulator: tensors, streams and graphs through ctypes."""

import ctypes
import functools
import threading
import weakref
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, byref, c_int, c_int64, c_size_t, c_uint8, c_void_p
from pathlib import Path

import numpy as np

import allrail.gpu

BUILD_DIRECTORY = Path(__file__).parents[2] / "build/python"
EMULATOR_LIBRARY = BUILD_DIRECTORY / "tests/emulator/libcuda_emulator.so"
_DLPACK_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6, "bfloat16": 4, "float8_e4m3fn": 10}
_thread_state = threading.local()
_runtime = []


class EmulatorState(ctypes.Structure):
    """The emulator's settings and counters. Must match the struct in tests/emulator/grid.h."""

    _fields_ = [
        (name, c_int64)
        for name in (
            "threads",
            "multiprocessors",
            "devices",
            "stale_layout",
            "allocations",
            "kernels",
            "waits",
            "device_syncs",
            "contexts",
            "fences",
            "supports_dma_buf",
            "dma_bufs",
        )
    ]


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def select_runtime(kind):
    """Select the "emulated" or the "real" CUDA runtime for this process. Return a device name."""
    if kind == "emulated":
        allrail.gpu.LIBRARY = library = EMULATOR_LIBRARY
    else:
        library = BUILD_DIRECTORY / "libcudart.so.13"
    _runtime[:] = [ctypes.CDLL(library)]
    return "cuda:0"


def get_emulator_state():
    return EmulatorState.in_dll(ctypes.CDLL(EMULATOR_LIBRARY), "emulator_state")


def call_runtime(name, *arguments):
    result = getattr(_runtime[0], f"cuda{name}")(*arguments)
    assert result == 0, f"cuda{name} returned {result}"


def create_handle(name, *arguments):
    handle = c_void_p()
    call_runtime(name, byref(handle), *arguments)
    return handle


def create_stream():
    return create_handle("StreamCreateWithFlags", 1)


def get_current_stream():
    return getattr(_thread_state, "stream", c_void_p())


@contextmanager
def use_stream(stream):
    previous, _thread_state.stream = get_current_stream(), stream
    try:
        yield
    finally:
        _thread_state.stream = previous


def synchronize_stream(stream=None):
    call_runtime("StreamSynchronize", stream or get_current_stream())


def wait_for_stream(stream, other_stream):
    """Make `stream` wait for the work that is currently queued on `other_stream`."""
    event = create_handle("EventCreateWithFlags", 2)
    call_runtime("EventRecord", event, other_stream)
    call_runtime("StreamWaitEvent", stream, event, 0)
    call_runtime("EventDestroy", event)


def capture_graph(work, thread_local=False):
    """Capture `work()` as a graph. Return a function that replays it on the current stream."""
    stream, graph = create_stream(), c_void_p()
    with use_stream(stream):
        call_runtime("StreamBeginCapture", stream, int(thread_local))
        try:
            work()
        finally:
            result = _runtime[0].cudaStreamEndCapture(stream, byref(graph))
    assert result == 0, f"cudaStreamEndCapture returned {result}"
    call_runtime("StreamDestroy", stream)
    instance = create_handle("GraphInstantiate", graph, c_int64(0))
    return lambda: call_runtime("GraphLaunch", instance, get_current_stream())


def capture_conditional(work):
    """Add to the current capture an `if` node with a true condition and `work()` as its body."""
    status, capture_id, graph = c_int(), c_int64(), c_void_p()
    dependencies, dependency_count, condition = c_void_p(), c_size_t(), c_int64()
    outputs = map(byref, (status, capture_id, graph, dependencies, c_void_p(), dependency_count))
    call_runtime("StreamGetCaptureInfo", get_current_stream(), *outputs)
    call_runtime("GraphConditionalHandleCreate", byref(condition), graph, 1, 1)
    # cudaGraphNodeParams: the node type, the handle, one `if` body, and that body as output.
    parameters = (c_int64 * 32)(13, 0, condition.value, 1 << 32)
    node = create_handle("GraphAddNode", graph, dependencies, None, dependency_count, parameters)
    call_runtime(
        "StreamUpdateCaptureDependencies", get_current_stream(), byref(node), None, c_size_t(1), 1
    )
    body = c_void_p.from_address(parameters[4])
    with use_stream(stream := create_stream()):
        call_runtime("StreamBeginCaptureToGraph", stream, body, None, None, c_size_t(0), 2)
        work()
        call_runtime("StreamEndCapture", stream, byref(c_void_p()))


def invalidate_capture():
    assert _runtime[0].cudaStreamSynchronize(get_current_stream()) != 0


def _copy_memory(destination, source, size):
    call_runtime(
        "MemcpyAsync",
        c_void_p(destination),
        c_void_p(source),
        c_size_t(size),
        4,
        get_current_stream(),
    )
    synchronize_stream()


class DeviceBuffer:
    """A GPU copy of an array's whole base buffer, with the same alignment modulo 16."""

    def __init__(self, array):
        self.host = get_base_array(array)
        self.host_address = self.host.ctypes.data
        memory = create_handle("MallocAsync", c_size_t(self.host.nbytes + 16), get_current_stream())
        weakref.finalize(
            self, call_runtime, "FreeAsync", memory, get_current_stream()
        ).atexit = False
        self.device_offset = memory.value + self.host_address % 16 - self.host_address
        self.upload()

    def upload(self):
        _copy_memory(self.host_address + self.device_offset, self.host_address, self.host.nbytes)

    def download(self):
        _copy_memory(self.host_address, self.host_address + self.device_offset, self.host.nbytes)


def get_base_array(array):
    return get_base_array(array.base) if isinstance(array.base, np.ndarray) else array


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device", c_int * 2),
        ("ndim", c_int),
        ("dtype", c_uint8 * 4),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_int64),
    ]


@CFUNCTYPE(c_int, ctypes.py_object, POINTER(_DLTensor))
def _export_dl_tensor(tensor, out):
    out[0] = tensor.dl_tensor
    return 0


@CFUNCTYPE(c_int, c_int, c_int, POINTER(c_void_p))
def _export_current_stream(device_type, index, out):
    out[0] = get_current_stream()
    return 0


# DLPackExchangeAPI: version 1.0, the previous API, three unused functions, and the two above.
_API = (c_void_p * 7)(
    1, 0, 0, 0, 0, *(ctypes.cast(f, c_void_p) for f in (_export_dl_tensor, _export_current_stream))
)
_API_NAME = b"dlpack_exchange_api"
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def get_dlpack_code(dtype):
    return _DLPACK_CODES.get(dtype.name, _DLPACK_CODES.get(dtype.kind))


class Tensor:
    """A GPU tensor with torch's DLPack exchange interface, and the strides of a NumPy array."""

    __slots__ = ("array", "buffer", "dl_tensor")
    __dlpack_c_exchange_api__ = _new_capsule(_API, _API_NAME, None)

    def __init__(self, array, buffer=None, device_index=0, managed=False):
        self.array = array
        self.buffer = buffer or DeviceBuffer(array)
        int64_array = c_int64 * array.ndim
        self.dl_tensor = _DLTensor(
            array.ctypes.data + self.buffer.device_offset,
            (13 if managed else 2, device_index),
            array.ndim,
            (get_dlpack_code(array.dtype), 8 * array.itemsize, 1, 0),
            int64_array(*array.shape),
            int64_array(*(stride // array.itemsize for stride in array.strides)),
        )

    def new_empty(self, shape):
        return Tensor(np.zeros(shape, self.array.dtype))

    def set(self, values):
        self.array[...] = values
        self.buffer.upload()
        return self

    def get(self):
        self.buffer.download()
        return self.array


class NumpyGpuGroup:
    """Wraps a CUDA group to take NumPy arrays, so that the CPU tests run on it unchanged."""

    def __init__(self, group):
        self.native = group
        self._stream = create_stream()

    def __getattr__(self, name):
        method = getattr(self.native, name)
        takes_arrays = name.startswith(("all_", "reduce_", "broadcast", "send", "recv"))
        return functools.partial(self._call_on_gpu, method) if takes_arrays else method

    def all_reduce_rms_norm(self, *arrays, **keywords):
        with use_stream(self._stream):
            results = self.native.all_reduce_rms_norm(*map(Tensor, arrays), **keywords)
            values = tuple(result.get() for result in results)
        self.native.check()
        return values

    def _call_on_gpu(self, method, x, *arguments, **keywords):
        out = keywords.pop("out", None)
        if get_dlpack_code(x.dtype) is None:  # DLPack has no code for this dtype.
            return method(x, *arguments, **keywords, **({} if out is None else {"out": out}))
        with use_stream(self._stream):
            tensors = [Tensor(x)]
            if out is not None:
                keywords["out"] = Tensor(
                    out, tensors[0].buffer if get_base_array(out) is get_base_array(x) else None
                )
            result = method(tensors[0], *arguments, **keywords)
            tensors[0].get()
            values = result and result.get()
        self.native.check()
        return values
