"""What the farm's users run."""

import random
from typing import NamedTuple

from schedload._model.units import GB, MINUTE


class Workload(NamedTuple):
    user: str
    app: str
    # With {} for one of `variants`.
    command: str
    variants: tuple[str, ...]
    # The kind of machine.
    kind: str
    cpus: int
    mem: int
    # How many jobs its user has submitted at once, at the busiest time.
    at_once: int
    minutes: int
    failure_rate: float = 0.05
    licence: str | None = None
    gpus: int = 0
    gpu_model: str | None = None
    # For a share of a device.
    gpu_mem: int = 0
    # The part of its CPUs and GPUs that a job keeps busy.
    effort: float = 0.9
    # When it is busiest: "day", "night" or "always".
    hours: str = "day"

    @property
    def use(self):
        return {self.licence: 1} if self.licence else {}

    def draw_command(self):
        return self.command.format(random.choice(self.variants), seed=random.randrange(100_000))

    def draw_seconds(self):
        return self.minutes * MINUTE * random.lognormvariate(-0.125, 0.5)

    def draw_status(self):
        return random.choice((1, 1, 2, 137)) if random.random() < self.failure_rate else 0


class Outsider(NamedTuple):
    """A process that was not started through schedload."""

    user: str
    command: str
    cpus: float
    mem: int
    gpu: int | None = None


_BLOCKS = ("pcie_link", "ddr_refresh", "l2_coherence", "dma_burst", "usb_suspend", "axi_order")
_TARGETS = ("firmware", "kernel", "toolchain", "sdk", "simulator")
_SUITES = ("unit", "api", "storage", "drivers", "upgrade")
_MODELS = ("ranker", "speech", "vision", "router")

# fmt: off
WORKLOADS = [
    Workload("qa", "formal", "prove --block {} --depth 60", _BLOCKS,
             "sim", 16, 96 * GB, 5, 180, licence="formal", effort=0.8),
    Workload("regress", "vcs", "./simv +test={} +seed={seed}", _BLOCKS,
             "sim", 8, 24 * GB, 35, 70, failure_rate=0.08, licence="vcs"),
    Workload("qa", "verdi", "verdi -ssf waves/{}.fsdb", _BLOCKS,
             "sim", 2, 16 * GB, 7, 90, failure_rate=0, licence="verdi", effort=0.4),
    Workload("nightly", "synth", "./synthesize --top {} --effort high", _BLOCKS,
             "sim", 8, 48 * GB, 14, 120, hours="night"),
    Workload("ci", "make", "make -j16 {}", _TARGETS,
             "build", 16, 20 * GB, 13, 25, effort=0.85),
    Workload("ci", "pytest", "pytest -n 4 tests/{}", _SUITES,
             "ci", 4, 6 * GB, 21, 30, failure_rate=0.1, effort=0.75),
    Workload("train", "pretrain", "torchrun --nproc-per-node 4 pretrain.py {}.yaml", _MODELS,
             "gpu", 32, 300 * GB, 4, 600, gpus=4, gpu_model="H100", hours="always"),
    Workload("train", "finetune", "python finetune.py --model {} --seed {seed}", _MODELS,
             "gpu", 8, 64 * GB, 6, 150, gpus=1, gpu_model="A100", effort=0.8),
    Workload("notebook", "jupyter", "jupyter lab --no-browser {}", _MODELS,
             "gpu", 2, 32 * GB, 1, 900, failure_rate=0, gpus=1, gpu_model="A100", effort=0,
             hours="always"),
    Workload("eval", "evaluate", "python evaluate.py --model {}", _MODELS,
             "gpu", 2, 12 * GB, 7, 45, gpus=1, gpu_model="L4", gpu_mem=8 * GB, effort=0.4),
]
# fmt: on

OUTSIDER_EFFORT = 0.85
OUTSIDERS = {
    "gpu05": Outsider("guest", "python render.py --frames 9000", 3, 18 * GB, gpu=3),
    "sim03": Outsider("guest", "./monte_carlo --runs 1000000", 6, 9 * GB),
    "sim27": Outsider("qa", "./gate_sim --full-chip", 44, 610 * GB),
    "build04": Outsider("backup", "zstd -T4 -19 /srv/artifacts.tar", 4, 2 * GB),
}
