"""The memory that this process may use: the machine's, within the limits of its control groups."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

lazy import psutil

_PROCESS_DIRECTORY = Path("/proc/self")
_UNLIMITED = 2**62  # cgroup v1 reports no limit as a number above this


class _CgroupInterface(NamedTuple):
    limit_file: str
    usage_file: str
    page_cache_keys: tuple[str, str]  # in memory.stat


_CGROUP_V1 = _CgroupInterface(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_CGROUP_V2 = _CgroupInterface("memory.max", "memory.current", ("active_file", "inactive_file"))


@functools.cache
def _find_cgroups(process_directory: Path) -> list[tuple[Path, _CgroupInterface]]:
    """Return the process's memory cgroup and its visible ancestors, since the limit of each one applies."""
    try:
        memberships, mounts = (
            (process_directory / name).read_text(errors="surrogateescape").splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return []
    cgroups: dict[str, Path] = {}
    for membership in memberships:
        _, controllers, cgroup = membership.split(":", 2)
        cgroups |= dict.fromkeys(controllers.split(","), Path(cgroup))
    directories = []
    for mount in mounts:
        _, _, _, root, mount_point, *_, file_system, _, options = mount.split(" ")
        if file_system == "cgroup2":
            cgroup_path, interface = cgroups.get(""), _CGROUP_V2
        elif file_system == "cgroup" and "memory" in options.split(","):
            cgroup_path, interface = cgroups.get("memory"), _CGROUP_V1
        else:
            continue
        relative_path = (
            cgroup_path.relative_to(root) if cgroup_path and cgroup_path.is_relative_to(root) else Path()
        )
        directories += [(mount_point / level, interface) for level in (relative_path, *relative_path.parents)]
    return directories


def _read_cgroup_limits() -> Iterator[tuple[int, int]]:
    """Yield (limit, available bytes) for each limited cgroup. The page cache counts as available."""
    for directory, interface in _find_cgroups(_PROCESS_DIRECTORY):
        with suppress(OSError, ValueError):  # no memory controller, or the limit is "max"
            if (limit := int((directory / interface.limit_file).read_text())) < _UNLIMITED:
                usage = int((directory / interface.usage_file).read_text())
                counters = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                page_cache = sum(int(counters.get(key, 0)) for key in interface.page_cache_keys)
                yield limit, max(0, limit - usage + page_cache)


def get_total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_cgroup_limits())])


def get_available_bytes() -> int:
    return min([psutil.virtual_memory().available, *(available for _, available in _read_cgroup_limits())])
