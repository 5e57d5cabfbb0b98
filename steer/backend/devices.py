"""The devices that ggml has besides the CPU."""

from enum import IntEnum
from typing import NamedTuple

from steer.backend.bindings import DeviceProperties, ggml


class _DeviceType(IntEnum):
    """`ggml_backend_dev_type`."""

    GPU = 1
    INTEGRATED_GPU = 2
    ACCELERATOR = 3  # works with the CPU on host memory, as BLAS does


class Device(NamedTuple):
    pointer: int

    def read_properties(self) -> DeviceProperties:
        properties = DeviceProperties()
        ggml.ggml_backend_dev_get_props(self.pointer, properties)
        return properties

    @property
    def backend_name(self) -> str:
        return ggml.ggml_backend_reg_name(ggml.ggml_backend_dev_backend_reg(self.pointer)).decode()

    @property
    def name(self) -> str:
        """ggml numbers RPC devices in the order of connection, which says nothing about a result."""
        names = {"RPC": "RPC", "MTL": "Metal"}
        return names.get(self.backend_name) or ggml.ggml_backend_dev_name(self.pointer).decode()


def _list_devices(device_type: _DeviceType) -> list[Device]:
    pointers = map(ggml.ggml_backend_dev_get, range(ggml.ggml_backend_dev_count()))
    devices = [Device(pointer) for pointer in pointers if ggml.ggml_backend_dev_type(pointer) == device_type]
    return [device for device in devices if device.backend_name != "RPC"]  # registered by other code


def list_accelerators() -> list[Device]:
    """llama.cpp adds these to every context, whatever is offloaded."""
    return _list_devices(_DeviceType.ACCELERATOR)


def list_local_gpus() -> list[Device]:
    """As llama.cpp selects them: each discrete GPU once, or else the integrated GPUs of one backend."""
    discrete: dict[bytes | int, Device] = {}
    for device in _list_devices(_DeviceType.GPU):
        discrete.setdefault(device.read_properties().device_id or device.pointer, device)
    integrated = _list_devices(_DeviceType.INTEGRATED_GPU)
    return [*discrete.values()] or [
        device for device in integrated if device.backend_name == integrated[0].backend_name
    ]
