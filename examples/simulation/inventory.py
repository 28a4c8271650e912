"""The farm's machines, licences and accounts."""

from typing import NamedTuple

from schedload._model.units import GB, MB


class Gpu(NamedTuple):
    model: str
    mem: int


class Machine(NamedTuple):
    name: str
    kind: str
    cpus: int
    mem: int
    cpu_model: str
    clock: int
    gpus: tuple[Gpu, ...] = ()


def _rack(kind, first, last, cpus, gigabytes, *rest):
    numbers = range(first, last + 1)
    return [Machine(f"{kind}{number:02}", kind, cpus, gigabytes * GB, *rest) for number in numbers]


_H100 = Gpu("NVIDIA H100 80GB HBM3", 81559 * MB)
_A100 = Gpu("NVIDIA A100-SXM4-40GB", 40960 * MB)
_L4 = Gpu("NVIDIA L4", 23034 * MB)

MACHINES = [
    *_rack("sim", 1, 18, 16, 128, "Intel(R) Xeon(R) Gold 6346 CPU", 3600),
    *_rack("sim", 19, 26, 32, 256, "AMD EPYC 7543 32-Core Processor", 3700),
    *_rack("sim", 27, 28, 64, 1024, "AMD EPYC 9554 64-Core Processor", 3750),
    *_rack("build", 1, 10, 32, 64, "AMD Ryzen 9 7950X 16-Core Processor", 5700),
    *_rack("ci", 1, 14, 8, 32, "Intel(R) Xeon(R) E-2388G CPU", 5100),
    *_rack("gpu", 1, 2, 96, 1024, "Intel(R) Xeon(R) Platinum 8468", 3800, (_H100,) * 8),
    *_rack("gpu", 3, 5, 48, 512, "AMD EPYC 7643 48-Core Processor", 3600, (_A100,) * 4),
    *_rack("gpu", 6, 8, 16, 128, "AMD EPYC 7313P 16-Core Processor", 3700, (_L4,) * 2),
]

DOWN_HOST = "sim07"
DRAINED_HOST = "ci09"
# By host, the index of the device.
FAILED_GPUS = {"gpu02": 5}

LICENCES = {"vcs": 36, "verdi": 6, "formal": 8}
# This one's sensor also sees the seats that are taken outside schedload.
SENSED_LICENCE, SENSOR_FIELD, SENSOR_HOST = "vcs", "seats_vcs_free", "build01"

CPU_LIMITS = {"nightly": 96}
ACCOUNTS = {
    "verification": {"weight": 200, "members": ["regress", "qa"]},
    "software": {"weight": 100, "members": ["ci"]},
    "research": {"weight": 150, "members": ["train", "eval", "notebook"]},
    "overnight": {"weight": 50, "members": ["nightly"]},
}

CHOOSER_SETTINGS = {
    "counters": {
        **LICENCES,
        SENSED_LICENCE: {
            "total": LICENCES[SENSED_LICENCE],
            "free_field": SENSOR_FIELD,
            "checkout_time": "1s",
        },
    },
    "pools": {
        "engineering": {},
        **{kind: {"parent": "engineering"} for kind in ("sim", "build", "ci")},
        "gpu": {},
    },
    "accounts": ACCOUNTS,
    "user_limits": {user: {"cpus": cpus} for user, cpus in CPU_LIMITS.items()},
    "gpu_idle_after": "3s",
}


def account_of(user):
    return next(name for name, account in ACCOUNTS.items() if user in account["members"])
