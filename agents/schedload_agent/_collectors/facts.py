"""Facts about the machine that last until it reboots."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress

import psutil

from schedload._model.fields import Fields, check_fields, without_nil
from schedload_agent._collectors.procfs import read_file
from schedload_agent._collectors.scope import Scope


def _max_clock() -> int | None:
    """In MHz. Most virtual machines state no maximum, but run at one speed."""
    try:
        frequency = psutil.cpu_freq()
    except Exception:  # What psutil raises here differs by platform, kernel and version.
        return None
    return (round(frequency.max or frequency.current) or None) if frequency else None


def cpu_model(cpuinfo: str) -> str | None:
    if named := re.search(r"^(?:model name|cpu|uarch)\s*: *(\S.*)", cpuinfo, re.MULTILINE):
        return " ".join(named[1].split())
    # Arm's kernel gives only numbers, which still tell one model from another.
    numbers = re.findall(r"^CPU (?:implementer|part)\s*: *(\S+)", cpuinfo, re.MULTILINE)
    return "arm " + " ".join(numbers[:2]) if numbers else None


def _distro() -> str | None:
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        return f"{release['ID']}-{release.get('VERSION_ID', '')}".rstrip("-")
    return None


def _libc() -> str | None:
    return "-".join(platform.libc_ver()).strip("-") or None


def machine_facts(scope: Scope) -> Fields:
    system = os.uname()
    facts = {
        "cpus": scope.cpus,
        "physical_cpus": scope.physical_cpus,
        "max_clock": _max_clock(),
        "osname": system.sysname.lower(),
        "osvers": system.release,
        "archname": system.machine,
        "cpu_model": cpu_model(read_file("/proc/cpuinfo").decode(errors="replace")),
        "mem_total": scope.mem_total,
        "distro": _distro(),
        "libc": _libc(),
    }
    return without_nil(check_fields(facts))
