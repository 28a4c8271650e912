"""A job's processes: those of one session. Without Linux's /proc, those of one process group."""

import fcntl
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal as signal
else:
    import _signal as signal  # noqa: F401  `signal` imports enum, a quarter of our start-up.

_HAS_PROC = os.path.exists("/proc/self/stat")


def read_proc(name: str) -> bytes:
    try:
        with open("/proc/" + name, "rb", 0) as file:
            return file.read()
    except OSError:
        return b""


def own_environment() -> "dict[bytes, bytes]":
    """Without the LC_CTYPE that Python sets for itself when it finds no locale."""
    environment = dict(os.environb)
    if environment.get(b"LC_CTYPE") in (b"C.UTF-8", b"C.utf8") and _HAS_PROC:
        del environment[b"LC_CTYPE"]
        for entry in read_proc("self/environ").split(b"\0"):
            if entry.startswith(b"LC_CTYPE="):
                environment[b"LC_CTYPE"] = entry.partition(b"=")[2]
    return environment


def _stat(pid: int) -> "list[bytes]":
    return read_proc(f"{pid}/stat").rpartition(b")")[2].split()


def _is_live(stat: "list[bytes]") -> bool:
    # A process whose first thread has exited shows as a zombie while the others run on.
    return bool(stat) and (stat[0] not in (b"Z", b"X") or int(stat[17]) > 1)


def born(pid: int) -> int:
    """Clock ticks from boot to its start, which tell it from a later one with its PID; or 0."""
    stat = _stat(pid)
    return int(stat[19]) if stat else 0


def is_running(pid: int, birth: int) -> bool:
    stat = _stat(pid)
    return _is_live(stat) and int(stat[19]) == birth


def namespace() -> str:
    """The same for two processes only if they see the same PIDs and abstract sockets.

    The part before the first dot changes at each boot.
    """
    try:
        inodes = [str(os.stat("/proc/self/ns/" + kind).st_ino) for kind in ("pid", "net")]
    except OSError:
        return "-"
    return ".".join([read_proc("sys/kernel/random/boot_id").decode()[:8], *inodes])


def _is_unused(number: int) -> bool:
    """Whether no process, group or session has this number. Linux then refuses it as an owner."""
    probe = os.open(os.devnull, os.O_RDONLY)
    try:
        fcntl.fcntl(probe, fcntl.F_SETOWN, number)
    except OSError as error:
        return isinstance(error, ProcessLookupError) and not _send(-number, 0)
    finally:
        os.close(probe)
    return False


class Session:
    def __init__(self, leader: int, birth: int) -> None:
        self.leader = leader
        self.birth = birth

    def _scan(self) -> "dict[int, float]":
        found = {}
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                stat = _stat(pid) if os.getsid(pid) == self.leader else []
            except OSError:
                continue
            if _is_live(stat):
                found[pid] = sum(map(int, stat[11:15])) / os.sysconf("SC_CLK_TCK")
        return found

    def members(self) -> "dict[int, float]":
        """Each live process, with the CPU seconds that it and its ended children have used."""
        if not _HAS_PROC:
            return {-self.leader: 0} if _send(-self.leader, 0) else {}
        if _is_unused(self.leader):  # The usual case, which a scan of a busy host would delay.
            return {}
        if born(self.leader) not in (0, self.birth):
            return {}  # A session's number is not given to a new process while it has members.
        # A process that forks and exits during a scan can hide its child from that one.
        return self._scan() or self._scan()

    @property
    def cancel_address(self) -> bytes:
        """While a login listens here, the job's wrapper takes CANCEL_SIGNAL to mean this job."""
        return b"schedload-cancel-%d-%d" % (self.leader, self.birth)

    def signal(self, *numbers: int) -> None:
        for pid in self.members():
            for number in numbers:
                _send(pid, number)

    def signal_group(self, number: int) -> None:
        _send(-self.leader, number)


def _send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True
