"""Running a compiled program's Plan as one CUDA graph: a chain of kernel nodes.

Each stream gets a graph of its own. A call compares its arrays' addresses with those of the last,
and sets the parameters of only the nodes that take a new one. The graph is built node by node,
since a capture of ours would make other threads' calls to the driver fail.

A stream that is capturing cannot launch a graph, so it gets the launches one by one.
"""

import ctypes
import itertools
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, ClassVar

from cuda.bindings import driver as cu

from steelkit._backends.cuda import driver, entry, launch, modules
from steelkit._backends.cuda.compiler import Binary
from steelkit._backends.cuda.plan import Descriptor, Plan
from steelkit._backends.cuda.variants import parameters_of
from steelkit._backends.plan import Step
from steelkit._backends.simd.python import built_in
from steelkit._integers import power_of_two_above
from steelkit._ir.dtypes import DType
from steelkit._ir.library import Array, Device, Library
from steelkit._ir.view import Scalar, View

_MAX_STREAMS = 16  # for which a program keeps its graphs
_MAX_KEPT_BYTES = 64 << 20  # a program with a larger arena runs long enough to set all its nodes
_PER_THREAD_STREAM = 2  # this handle means another stream in each thread
_LARGEST_PARAMETER = 128  # a tensor map


class _Arena:
    """If an arena moved, every node would have to be set. So small ones are kept.

    The programs of one stream run in turn, so those of about one size share theirs. It was
    allocated for that stream, so its library reuses it only after the work in flight.
    """

    _kept: ClassVar[weakref.WeakValueDictionary[Any, "_Arena"]] = weakref.WeakValueDictionary()

    def __init__(self, array: Array) -> None:
        self.array = array

    @classmethod
    def shared(cls, size: int, library: Library, device: Device, stream: Any) -> "_Arena":
        size = power_of_two_above(max(size, 1))
        key = size, library, device, stream
        if (arena := cls._kept.get(key)) is None:
            arena = cls._kept[key] = cls(library.allocator((size,), DType.uint8, device)())
        return arena


class _Graph:
    def __init__(self, configs: Sequence[entry.Config], ordinal: int, arena: _Arena | None) -> None:
        """The nodes' parameters are zeros until they are set."""
        self.arena, self.lock = arena, threading.Lock()
        self.words: list[Any] | None = None  # that the nodes hold, if they all do
        self.nodes = list[int]()
        with driver.despite_captures():
            graph = driver.call(cu.cuGraphCreate, 0)
            _destroy_with(self, ordinal, cu.cuGraphDestroy, graph)
            for config in configs:
                self._append(graph, config)
            self.executable = driver.call(cu.cuGraphInstantiate, graph, 0)
            _destroy_with(self, ordinal, cu.cuGraphExecDestroy, self.executable)

    def _append(self, graph: Any, config: entry.Config) -> None:
        zeros = ctypes.create_string_buffer(_LARGEST_PARAMETER)
        pointers = (ctypes.c_void_p * config.parameters)()
        pointers[:] = [ctypes.addressof(zeros)] * config.parameters
        given = cu.CUDA_KERNEL_NODE_PARAMS()
        given.func, given.kernelParams = config.function, ctypes.addressof(pointers)
        given.gridDimX, given.gridDimY, given.gridDimZ = config.programs, 1, 1
        given.blockDimX, given.blockDimY, given.blockDimZ = config.threads, 1, 1
        given.sharedMemBytes = config.shared_bytes
        node = driver.call(cu.cuGraphAddKernelNode, graph, None, 0, given)
        if self.nodes:
            edge = cu.CUgraphEdgeData()
            if config.starts_early:
                edge.from_port = cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
                edge.type = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
            # Before CUDA 13, the function of the plain name takes no edge.
            add = getattr(cu, "cuGraphAddDependencies_v2", cu.cuGraphAddDependencies)
            driver.call(add, graph, [cu.CUgraphNode(self.nodes[-1])], [node], [edge], 1)
        self.nodes.append(int(node))


def _destroy_with(owner: object, ordinal: int, destroy: Any, handle: Any) -> None:
    """The driver lets a graph that is in flight finish first."""

    def finalize() -> None:
        with driver.on_device(ordinal), driver.despite_captures():
            driver.call(destroy, handle)

    weakref.finalize(owner, finalize).atexit = False


def load(plan: Plan, binaries: Sequence[Binary], library: Library, device: Device) -> Step:
    if not plan.launches:
        return lambda slots: None
    return _Program(plan, binaries, library, device).run


class _Program:
    def __init__(
        self, plan: Plan, binaries: Sequence[Binary], library: Library, device: Device
    ) -> None:
        self._library, self._device, ordinal = library, device, device.ordinal
        self._modules = [modules.load(binary, ordinal, self) for binary in binaries]
        arena, functions = plan.arena(), [module.function for module in self._modules]
        records = launch.records_of(plan, binaries, functions, arena, library)
        self._in_turn = launch.step_of(records, arena, library, device)
        self._configs = [record.config for record in records]
        self._scripts = [launch.script_of([x], ordinal, launch.SET_NODE) for x in records]
        self._set_node = built_in(entry.set_cuda_node)
        self._arena_bytes = arena.size
        self._allocate = library.allocator((arena.size,), DType.uint8, device)
        self._graphs: dict[Any, _Graph] = {}

        # A call's *words* are its arrays' addresses, its numbers, and the arena's address.
        arrays, numbers = (defaultdict[int, set[int]](set) for _ in range(2))
        in_arena = set[int]()
        for node, each in enumerate(plan.launches):
            for x in parameters_of(each):
                if isinstance(x, Scalar):
                    numbers[x.slot].add(node)
                elif isinstance(x, View | Descriptor):
                    slot = x.slot if isinstance(x, View) else x.view.slot
                    (in_arena if slot in arena.offsets else arrays[slot]).add(node)
        self._arrays, self._numbers = [*arrays], [*numbers]
        self._takers: list[set[int]] = [*arrays.values(), *numbers.values(), in_arena]

    def run(self, slots: list[Any]) -> None:
        ordinal = self._device.ordinal
        if not driver.is_current(ordinal):
            with driver.on_device(ordinal):
                return self.run(slots)
        stream = self._library.stream(ordinal)
        if driver.call(cu.cuStreamIsCapturing, stream):
            for module in self._modules:
                module.stays = True
            return self._in_turn(slots)

        key = (stream, threading.get_ident()) if stream == _PER_THREAD_STREAM else stream
        graph = self._graphs.get(key) or self._new_graph(key)
        arena = graph.arena.array if graph.arena else self._allocate()
        address, item = self._library.address, slots.__getitem__
        words = [*map(address, map(item, self._arrays)), *map(item, self._numbers), address(arena)]
        with graph.lock:
            if words != graph.words:
                self._set_nodes(graph, words, slots)
            driver.call(cu.cuGraphLaunch, graph.executable, stream)
        return None

    def _new_graph(self, key: Any) -> _Graph:
        modules.unload_idle(self._device.ordinal)
        arena = None
        if self._arena_bytes <= _MAX_KEPT_BYTES:
            arena = _Arena.shared(self._arena_bytes, self._library, self._device, key)
        graph = _Graph(self._configs, self._device.ordinal, arena)
        self._graphs = dict([*self._graphs.items(), (key, graph)][-_MAX_STREAMS:])
        return graph

    def _set_nodes(self, graph: _Graph, words: list[Any], slots: list[Any]) -> None:
        """Launches that are already queued keep their parameters."""
        old, graph.words = graph.words, None  # in case of an interrupt
        changed = map(operator.ne, words, old) if old else itertools.repeat(True)
        address, executable = self._library.address, int(graph.executable)
        for node in set[int]().union(*itertools.compress(self._takers, changed)):
            script, handle = self._scripts[node], graph.nodes[node]
            outcome = self._set_node(script, slots, address, words[-1], executable, handle)
            launch.check(outcome, launch.SET_NODE)
        graph.words = words
