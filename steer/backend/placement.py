"""Which devices hold a model's layers, and whether its weights and contexts fit there.

llama.cpp counts the output head as a layer after the last block, and offloads from the head downwards.
Metal and an RPC server's CPU allocate more memory than they have, so sizes are checked before allocating.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from steer import limits, memory
from steer.backend.devices import Device, list_accelerators, list_local_gpus
from steer.backend.rpc import open_connection, parse_addresses
from steer.backend.weights import Weights
from steer.errors import InputError, LimitError, ModelError
from steer.limits import format_bytes

_BLOCK_TENSOR = re.compile(r"blk\.(\d+)\.")
_MAX_BLOCKS = 512  # LLAMA_MAX_LAYERS
_MAX_RESERVED_BYTES = 2**30  # a suggested layer count leaves this much, or a tenth, for compute buffers


class MemoryUse(NamedTuple):
    host_bytes: int
    device_bytes: int


def is_offload_requested(gpu_layers: int, rpc: str | Sequence[str]) -> bool:
    """Whether any layer would leave the host. Raises `InputError` if `rpc` is invalid or cannot be used."""
    addresses = parse_addresses(rpc)
    if addresses and not gpu_layers:
        raise InputError("--rpc offloads layers, and --gpu-layers 0 offloads none; omit one of them")
    return bool(gpu_layers and (addresses or list_local_gpus()))


def check_placement(path: Path, gpu_layers: int, rpc: str | Sequence[str]) -> None:
    """Raise as loading would if a server cannot be used or the weights do not fit, but without loading."""
    with closing(Weights(path)) as weights, closing(Placement(weights, gpu_layers, rpc)) as placement:
        placement.check_weights()


def _get_block_count(weights: Weights, key: str) -> int:
    """0 for an invalid value, which llama.cpp reports when it loads the file."""
    count = weights.get_hyperparameter(key, 0)
    return int(count) if count in range(_MAX_BLOCKS + 1) else 0


class Placement:
    """It holds its RPC connections until `close`. A negative `gpu_layers` offloads every layer."""

    def __init__(self, weights: Weights, gpu_layers: int, rpc: str | Sequence[str]) -> None:
        self._weights = weights
        is_offloaded = is_offload_requested(gpu_layers, rpc)
        with ExitStack() as stack:
            connections = (stack.enter_context(open_connection(address)) for address in parse_addresses(rpc))
            self._connections = list(dict.fromkeys(connections))
            remote = [Device(pointer) for each in self._connections for pointer in each.device_pointers]
            self.devices = [*remote, *list_local_gpus()] if is_offloaded else []
            self._initial_free_bytes = self._read_free_bytes()
            self._exit_stack = stack.pop_all()
        self._layer_count = _get_block_count(weights, "block_count") + 1  # with multi-token prediction
        if not is_offloaded:
            gpu_layers = 0
        self.offloaded_count = self._layer_count if gpu_layers < 0 else min(gpu_layers, self._layer_count)

    def close(self) -> None:
        self._exit_stack.close()

    @property
    def uses_cpu(self) -> bool:
        """Whether the CPU computes more than the embedding lookup."""
        return not self.devices or self.offloaded_count < self._layer_count

    @property
    def uses_rpc(self) -> bool:
        return bool(self._connections)

    @property
    def name(self) -> str:
        """Such as `CPU+BLAS`, `Metal` or `CUDA0+CPU (12 of 33 layers offloaded)`. It has no host names."""
        names = [device.name for device in self.devices]
        if not self.uses_cpu:
            return "+".join(names)
        name = "+".join([*names, "CPU", *(device.name for device in list_accelerators())])
        return f"{name} ({self.offloaded_count} of {self._layer_count} layers offloaded)" if names else name

    def is_tensor_offloaded(self, name: str) -> bool:
        depth = self._get_depth(name)
        return depth is not None and depth < self.offloaded_count

    def _get_depth(self, name: str) -> int | None:
        """The distance of a tensor's layer from the output head. None for an input embedding."""
        if match := _BLOCK_TENSOR.match(name):
            return max(0, self._layer_count - 1 - int(match[1]))
        return None if "embd" in name else 0

    def check_connections(self) -> None:
        for connection in self._connections:
            if connection.is_lost:
                raise ModelError(f"lost the RPC server {connection.address}; load the model again")

    def check_weights(self) -> None:
        """Raise `LimitError` unless the weights fit the host and the devices."""
        weights = self._weights
        host_bytes = sum(each.n_bytes for name, each in weights.items() if not self.is_tensor_offloaded(name))
        if host_bytes > (total_bytes := memory.get_total_bytes()):
            raise LimitError(
                f"{weights.paths[0]} holds {format_bytes(host_bytes)} of weights"
                f"{' that are not offloaded' if self.devices else ''}, and this process may use "
                f"{format_bytes(total_bytes)} of memory; use a smaller quantisation"
            )
        if self.devices and self._count_weight_bytes(self.offloaded_count) > self._initial_free_bytes:
            raise self.create_capacity_error()

    def check_context(self, use: MemoryUse, description: str) -> None:
        """Raise `LimitError` unless a context fits beside the loaded weights."""
        limits.check_available_memory(use.host_bytes, description)
        if self.devices:
            # A server's CPU reports all its memory as free, however much is allocated.
            remaining_bytes = self._initial_free_bytes - self._count_weight_bytes(self.offloaded_count)
            if use.device_bytes > min(remaining_bytes, self._read_free_bytes()):
                raise self.create_capacity_error(description, use.device_bytes)

    def create_capacity_error(self, context_description: str = "", context_bytes: int = 0) -> LimitError:
        """The error for weights, or weights and a context, that the devices cannot hold."""
        free_bytes, weight_bytes = self._initial_free_bytes, self._count_weight_bytes(self.offloaded_count)
        usable_bytes = free_bytes - min(_MAX_RESERVED_BYTES, free_bytes / 10)
        fitting_counts = (
            count
            for count in reversed(range(self.offloaded_count))
            if self._count_weight_bytes(count) + context_bytes * count / self.offloaded_count <= usable_bytes
        )
        advice = f"--gpu-layers {next(fitting_counts, 0)}"
        if advice.endswith(" 0") and self.uses_rpc:
            advice += " without --rpc"
        sizes = f"{format_bytes(weight_bytes)} of weights"
        if context_description:
            size = f"{format_bytes(context_bytes)} for " if context_bytes else ""
            sizes += f", {size}{context_description},"
        return LimitError(
            f"{self._weights.paths[0].name} does not fit on {'+'.join(each.name for each in self.devices)}: "
            f"{sizes} and compute buffers must fit in {format_bytes(free_bytes)} of free memory; "
            f"try {advice}, or a {'shorter text' if context_description else 'smaller quantisation'}"
        )

    def _read_free_bytes(self) -> float:
        """A device that does not know its memory reports a total of 0."""
        properties = [device.read_properties() for device in self.devices]
        return sum(each.memory_free if each.memory_total else math.inf for each in properties)

    def _count_weight_bytes(self, offloaded_count: int) -> int:
        """The size of the weights on the devices, if `offloaded_count` layers were offloaded."""
        return sum(self._bytes_by_depth[depth] for depth in range(offloaded_count))

    @functools.cached_property
    def _bytes_by_depth(self) -> Counter[int | None]:
        sizes: Counter[int | None] = Counter()
        for name, weight in self._weights.items():
            sizes[self._get_depth(name)] += weight.n_bytes
        if "output.weight" not in self._weights and "token_embd.weight" in self._weights:
            sizes[0] += self._weights["token_embd.weight"].n_bytes  # a tied head is a copy of it
        for depth in range(1, 1 + _get_block_count(self._weights, "nextn_predict_layers")):
            del sizes[depth]  # llama.cpp does not load these blocks
        return sizes
