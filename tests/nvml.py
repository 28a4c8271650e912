"""GPUs for tests: a stub NVML library, under the real nvidia-ml-py.

nvml = Nvml(tmp_path / "nvml", count=2)
nvml.gpus[1].set(name="Tesla T4", total=16 * GIB)
nvml.activate(monkeypatch)    # Processes that start from now on see these devices.
...
nvml.gpus[0].set(used=GIB, compute={pid: GIB})    # They see this at their next call.
"""

import json
import os
import shutil
import sys
from pathlib import Path

from tests import nvml_stub

MIB, GIB = 1024**2, 1024**3

# A job with the arguments FOLDER MIB FILE [SECONDS]. It keeps that much of GPU 3 in the stub until
# the file exists or the time has passed. With 0 it takes what JAX would.
ON_THE_GPU = """
import fcntl, json, os, signal, sys, time
def take(mib):
    with open(sys.argv[1] + "/events") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with open(sys.argv[1] + "/state") as file:
            state = json.load(file)
        gpu = state["3"]
        gpu["compute"][str(os.getpid())] = mib << 20
        gpu["compute"] = {pid: size for pid, size in gpu["compute"].items() if size}
        gpu["used"], gpu["util"] = sum(gpu["compute"].values()), 85
        assert gpu["used"] <= gpu["total"], "out of memory"
        with open(sys.argv[1] + "/mine", "w") as file:
            json.dump(state, file)
        os.replace(file.name, sys.argv[1] + "/state")
signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
fraction = float(os.environ.get("XLA_PYTHON_CLIENT_MEM_FRACTION", 0.75))
try:
    take(int(sys.argv[2]) or int(fraction * 81559) + 500)
    end = time.monotonic() + float((sys.argv[4:] or ["inf"])[0])
    while time.monotonic() < end and not any(map(os.path.exists, [sys.argv[3], "all.open"])):
        time.sleep(0.02)
finally:
    take(0)
"""


class _Subject:
    def __init__(self, save, **traits):
        self._save = save
        self.traits = traits

    def __getattr__(self, name):
        if name not in self.traits:
            raise AttributeError(name)
        return self.traits[name]

    def set(self, **traits):
        """Replace these traits in one step."""
        assert traits.keys() <= self.traits.keys(), traits
        self.traits |= traits
        self._save()


class Nvml:
    """One host's driver and devices. Each has its own copy of the library, in `folder`."""

    def __init__(self, folder, count=4):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True)
        shutil.copy(nvml_stub.__file__, self._folder / "pynvml.py")
        (self._folder / "events").touch()
        paths = filter(None, (str(self._folder), os.environ.get("PYTHONPATH")))
        self.environment = {"PYTHONPATH": os.pathsep.join(paths)}
        # `errors` maps "init" or "count" to an NVML error code, and `names` a PID to a path.
        self.driver = _Subject(self._save, errors={}, hangs=False, count=0, generation=0, names={})
        self.gpus = []
        self.reload_driver(count)

    def _new_gpu(self, index):
        return _Subject(
            self._save,
            name="NVIDIA H100",  # Lone surrogates stand for bytes that are not UTF-8.
            uuid=f"GPU-{index:04x}abcd-0000-1111-2222-333344445555",
            total=80 * GIB,
            reserved=500 * MIB,  # The first version of the memory query counts this as used.
            used=0,
            util=0,
            compute={},  # Each process's ID, and its bytes or None.
            graphics={},
            mps={},  # The clients of an MPS server, likewise.
            utils={},  # Each process's percentage.
            mig=False,
            mig_pending=False,
            compute_mode=0,  # 2 is prohibited, and 3 is one process at a time.
            numa_node=None,
            # An NVML error code for any of: handle, name, uuid, memory, memory_v2, util, compute,
            # graphics, mig, compute_mode, numa_node. {"handle": 15} is a lost device.
            errors={},
            hangs=False,
        )

    def reload_driver(self, count):
        """Every device fails until NVML is shut down and initialised. It then finds `count`."""
        self.gpus = self.gpus[:count] + [self._new_gpu(n) for n in range(len(self.gpus), count)]
        self.driver.set(count=count, generation=self.driver.generation + 1)

    def activate(self, monkeypatch):
        """Give these devices to the processes that the test starts from now on."""
        monkeypatch.setenv("PYTHONPATH", self.environment["PYTHONPATH"])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def load_here(self, monkeypatch):
        """Make `import pynvml` in this process give these devices, and return that module."""
        # A new copy of the module: a thread that an earlier test abandoned may still use the old.
        monkeypatch.setitem(sys.modules, "pynvml", None)  # The old module comes back afterwards.
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        return nvml_stub.load_binding(self._folder)

    def calls(self, event):
        """The number of `init`, `shutdown`, `shutdown during a call` or `handle N` so far."""
        return (self._folder / "events").read_text().splitlines().count(event)

    def _save(self):
        subjects = {"driver": self.driver, **dict(enumerate(self.gpus))}
        draft = self._folder / "state.new"
        draft.write_text(json.dumps({name: one.traits for name, one in subjects.items()}))
        draft.replace(self._folder / "state")
