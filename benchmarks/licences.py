"""How full a simulated licence server is kept, by how often its sensor reads it."""

from dataclasses import asdict

from tests.licence_server import simulate

CASES = {
    **{f"read every {interval} s": {"interval": interval} for interval in (10, 30, 60)},
    "5 minutes late": {"interval": 30, "latest": 300},
    "5 minutes late, with names": {"interval": 30, "latest": 300, "names": True},
}


def measure():
    return {name: asdict(simulate(1, hours=240, **case)) for name, case in CASES.items()}
