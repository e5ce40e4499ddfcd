"""All that differs from one operating system to another: folders, files, cores and memory."""

import contextlib
import ctypes
import mmap
import os
import platform
import re
import struct
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

_PROC, _SYS = Path("/proc"), Path("/sys")
# By controller, which cgroup v2 leaves unnamed: the files of the limit and of the usage, and the
# prefix of the statistics that count a group's descendants too.
_MEMORY_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_QUOTA_FILES = {"": ("cpu.max",), "cpu": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD.
_MALLOC_SETTINGS = {-1: 1 << 30, -2: 64 << 20, -3: 32 << 20}
_M_ARENA_MAX = -8
# Windows' SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for a core: whether it has several threads, its
# rank in speed, a bit for each of its threads, and their group.
_WINDOWS_CORE = struct.Struct("<8x?B22xQH6x")


def user_folder(kind: Literal["cache", "data"]) -> Path:
    """A Mac has the folders of Linux. Without a home, nothing can be found or saved in it."""
    from platformdirs import unix, windows

    layout = windows.Windows if sys.platform == "win32" else unix.Unix
    folders = layout("blockdraft", appauthor=False)
    with contextlib.suppress(RuntimeError):
        return folders.user_cache_path if kind == "cache" else folders.user_data_path
    return Path(os.devnull)


def change_time(file: Path) -> int:
    """When it was last written, even if its time of modification was then set back."""
    if sys.platform == "win32":  # There st_ctime is the time of creation.
        import msvcrt

        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO, where it is the fourth.
        with file.open("rb") as stream:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
            if not ctypes.windll.kernel32.GetFileInformationByHandleEx(
                handle, 0, times, ctypes.sizeof(times)
            ):
                raise ctypes.WinError()
        return int(times[3])
    return file.stat().st_ctime_ns


def processor_name() -> str:
    if sys.platform == "win32":
        import winreg

        first = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, first) as key:
            return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
    if sys.platform == "darwin":
        return _sysctl("machdep.cpu")["machdep.cpu.brand_string"]
    found = re.search(r"model name\s*: (.*)", _read(_PROC / "cpuinfo"))
    return found[1] if found else platform.machine()


def default_threads() -> int:
    """One thread for each performance core that this process may use, within its CPU quota."""
    if sys.platform == "win32":
        import psutil

        size = ctypes.c_ulong(_WINDOWS_CORE.size * psutil.cpu_count())
        records = ctypes.create_string_buffer(size.value)
        if not ctypes.windll.kernel32.GetLogicalProcessorInformationEx(
            0, records, ctypes.byref(size)
        ):
            raise ctypes.WinError()
        return _windows_cores(records.raw[: size.value], psutil.Process().cpu_affinity())
    if sys.platform == "darwin":
        return _mac_cores()
    return _linux_cores(os.sched_getaffinity(0))


def _windows_cores(records: bytes, allowed: list[int]) -> int:
    """A process starts in one group of up to 64 threads, and an affinity names none beyond it."""
    cores = [
        (rank, is_threaded)
        for is_threaded, rank, threads, group in _WINDOWS_CORE.iter_unpack(records)
        if group == 0 and (not allowed or any(threads >> cpu & 1 for cpu in allowed))
    ]
    # AMD's compact cores rank lower too, but are worth using. Intel's small ones have one thread.
    return sum(rank == max(cores)[0] or is_threaded for rank, is_threaded in cores) or 1


def _mac_cores() -> int:
    facts = _sysctl("hw")
    efficient = [key.removesuffix("name") for key, name in facts.items() if name == "Efficiency"]
    return int(facts["hw.physicalcpu"]) - sum(int(facts[f"{x}physicalcpu"]) for x in efficient)


def _linux_cores(allowed: set[int]) -> int:
    cpus = allowed - _cpu_list(_SYS / "devices/cpu_atom/cpus") or allowed  # Intel's small cores.
    siblings = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({min(_cpu_list(_SYS / siblings.format(cpu)), default=cpu) for cpu in cpus})
    for folder, files in _cgroups(_QUOTA_FILES):
        with contextlib.suppress(ValueError):  # No quota reads as "max", or as -1.
            quota, period = map(int, " ".join(_read(folder / file) for file in files).split())
            cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores


def stay_at_full_speed() -> None:
    """Windows moves a program to its small cores once its window is out of sight."""
    if sys.platform == "win32":
        this_process, power_throttling = ctypes.c_void_p(-1), 4
        off = struct.pack("3I", 1, 1, 0)  # The version, the policy for speed, and its state.
        ctypes.windll.kernel32.SetProcessInformation(this_process, power_throttling, off, len(off))


def has_gpu_driver() -> bool:
    if sys.platform == "win32":
        return Path(os.environ["SYSTEMROOT"], "System32/nvcuda.dll").exists()
    return any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))


def memory_nodes() -> int:
    """With more than one, some memory is further from a core than the rest."""
    return len(_cpu_list(_SYS / "devices/system/node/has_cpu")) or 1


def huge_pages(size: int) -> mmap.mmap:
    """Untouched memory, which is on huge pages where the system has them."""
    if sys.platform == "win32":  # Its large pages need a privilege.
        return mmap.mmap(-1, size)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def keep_freed_memory() -> None:
    """Stop glibc from unmapping each large block that is freed."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def share_one_heap() -> None:
    """Before threads start. glibc gives each a heap, whose free end cannot be returned."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def return_freed_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def used_memory() -> int:
    """Bytes of main memory that this process holds."""
    import psutil

    return int(psutil.Process().memory_info().rss)


def available_memory() -> int:
    """Bytes of main memory that this process could still use."""
    import psutil

    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    for folder, (*files, prefix) in _cgroups(_MEMORY_FILES):
        with contextlib.suppress(OSError, ValueError):  # No limit reads as "max".
            limit, usage = (int((folder / file).read_text()) for file in files)
            # Usage includes cached files, which the kernel gives up when memory is needed.
            stats = (folder / "memory.stat").read_text()
            cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", stats, re.MULTILINE)
            yield limit - usage + sum(map(int, cached))


def _cgroups(files: Mapping[str, tuple[str, ...]]) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """This process's group and each one around it, for the controllers that have `files`."""
    for line in _read(_PROC / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for controller in files.keys() & controllers.split(","):
            for group in (own, *own.parents):
                yield _SYS / "fs/cgroup" / controller / group, files[controller]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _cpu_list(path: Path) -> set[int]:
    """Linux writes one as 0-3,8."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(path))
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}


def _sysctl(prefix: str) -> dict[str, str]:
    text = subprocess.run(["/usr/sbin/sysctl", prefix], capture_output=True, text=True).stdout
    return dict(re.findall(r"^(\S+): (.*)$", text, re.MULTILINE))
