"""Decides whether a family of Triton kernels may run on a device. One that may not gives way to its definitions.

A family is a module of `kernels/`. It is checked at its first use with each type, and a pass is remembered on disk.
"""

import hashlib
import logging
from contextlib import suppress
from importlib import import_module

import torch

from sparsefuse.ops.sources import sources_digest
from sparsefuse.process import cache_root

_REMEDIES = {
    "C compiler": "install gcc",
    "Python.h": "install Python's headers, such as python3-dev",
    "returned non-zero exit status": "install gcc and Python's headers, such as python3-dev",
}
_faults: dict[tuple[str, torch.device, torch.dtype], str | None] = {}
_reported: set[str] = set()
_log = logging.getLogger(__name__)


def may_run(family: str, device: torch.device, dtype: torch.dtype) -> bool:
    key = family, device, _checked_type(dtype)
    if key not in _faults:
        record = cache_root() / "kernels" / _record_name(*key)
        if record.exists():
            _faults[key] = None
        elif fault := check(*key):
            _set_fault(key, fault)
        else:
            _faults[key] = None
            with suppress(OSError):  # each process then checks for itself
                record.parent.mkdir(parents=True, exist_ok=True)
                record.touch()
    return _faults[key] is None


def give_up(family: str, device: torch.device, dtype: torch.dtype, error: Exception) -> None:
    """For a launch that has failed after the check, as a wider variant may."""
    _set_fault((family, device, _checked_type(dtype)), describe(error))


def has_fault(device: torch.device) -> bool:
    """Whether any op runs its definition there. Those wait for the device, so no CUDA graph can hold them."""
    return any(fault and own == device for (_, own, _), fault in _faults.items())


def check(family: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """What is wrong with those kernels, or None. It reads no earlier verdict."""
    _log.info("Compiling and checking the %s kernels for %s, once", family, _device_name(device))
    try:
        error = import_module("sparsefuse.ops.probes").error_of(family, device, dtype)
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as failure:
        return describe(failure)
    return error and f"WRONG: {error}"


def describe(error: Exception) -> str:
    """One line, with the remedy if it is known."""
    text = " ".join(str(error).split())
    remedy = next((f" To mend it, {remedy}." for cause, remedy in _REMEDIES.items() if cause in text), "")
    return f"FAILS: {type(error).__name__}: {text[-200:]}{remedy}"


def _set_fault(key: tuple[str, torch.device, torch.dtype], fault: str) -> None:
    _faults[key] = fault
    if (cause := fault.rpartition("To mend it")[2]) not in _reported:  # a missing compiler fails every family alike
        _reported.add(cause)
        _log.warning("Plain torch, which is slower, replaces the %s kernels on %s. %s", key[0], key[1], fault)


def _checked_type(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype.is_floating_point else torch.float32


def _device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def _record_name(family: str, device: torch.device, dtype: torch.dtype) -> str:
    versions = _device_name(device), torch.__version__, import_module("triton").__version__, sources_digest("kernels")
    return f"{family}-{hashlib.sha256(repr((*versions, dtype)).encode()).hexdigest()[:16]}"
