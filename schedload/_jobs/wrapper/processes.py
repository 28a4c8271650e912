"""Finding and signalling a job's processes. Without Linux's /proc, they are one process group."""

import os
import signal
import stat

_HAS_PROC = os.path.exists("/proc/self/stat")
_LISTS_CHILDREN = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
_PR_SET_CHILD_SUBREAPER = 36
# How the command line of a login and of its runners begins, after Python's options.
BOOT_START = b"import io;exec("
SPOOL_MODULE = "schedload._jobs.spool"


def adopt_orphans() -> bool:
    """Become the parent of every descendant whose own parent ends. Say whether that is possible."""
    try:
        import ctypes

        return not ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    except (ImportError, AttributeError, OSError):
        return False


def read_proc(name: str) -> bytes:
    try:
        with open("/proc/" + name, "rb", 0) as file:
            return file.read()
    except OSError:
        return b""


def _numbers_in(folder: str) -> "list[str]":
    try:
        return list(filter(str.isdigit, os.listdir("/proc/" + folder)))
    except OSError:
        return []


class Process:
    """As it is now. One that has gone is not `is_live`, and has a `born` of 0."""

    def __init__(self, pid: int) -> None:
        self.pid = self.group = self.session = pid
        self.parent = self.born = self._handled = self._ignored = 0
        self.is_live = False
        fields = read_proc(f"{pid}/stat").rpartition(b")")[2].split()
        if fields:
            self.parent, self.group, self.session = map(int, fields[1:4])
            self.born = int(fields[19])
            self._handled, self._ignored = int(fields[29]) | int(fields[31]), int(fields[30])
            # A process whose first thread has exited shows as a zombie while the others run on.
            self.is_live = fields[0] not in (b"Z", b"X") or int(fields[17]) > 1

    def handles(self, number: int) -> bool:
        """Whether it catches or blocks this signal."""
        return bool(self._handled >> (number - 1) & 1)

    def ignores(self, number: int) -> bool:
        return bool(self._ignored >> (number - 1) & 1)

    @property
    def command(self) -> bytes:
        return read_proc(f"{self.pid}/cmdline").replace(b"\0", b" ").strip()

    @property
    def is_a_login(self) -> bool:
        """Or a spool, that a job's own `rschedule` started. Their jobs have holds of their own."""
        marks = b" -ISc " + BOOT_START, b" -Pm %s " % SPOOL_MODULE.encode()
        return self.pid == self.session and any(mark in self.command for mark in marks)

    def pipe_ends(self) -> "dict[str, tuple[str, bool]]":
        """By the path of each descriptor that leads to a pipe: which, and whether it writes."""
        ends = {}
        for number in _numbers_in(f"{self.pid}/fd"):
            path = f"/proc/{self.pid}/fd/{number}"
            try:
                ends[path] = os.readlink(path), bool(os.lstat(path).st_mode & stat.S_IWUSR)
            except OSError:
                pass
        return {path: end for path, end in ends.items() if end[0].startswith("pipe:")}


def born(pid: int) -> int:
    """Clock ticks from boot to its start, which tell it from a later one with its PID; or 0."""
    return Process(pid).born


def is_running(pid: int, birth: int) -> bool:
    process = Process(pid)
    return process.is_live and process.born == birth


def namespace() -> str:
    """The same for two processes only if they see the same PIDs and abstract sockets.

    The part before the first dot changes at each boot.
    """
    try:
        inodes = [str(os.stat("/proc/self/ns/" + kind).st_ino) for kind in ("pid", "net")]
    except OSError:
        return "-"
    return ".".join([read_proc("sys/kernel/random/boot_id").decode()[:8], *inodes])


def _send(pid: int, number: int) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _descendants(roots: "list[int]", skipped: "set[int]") -> "list[Process]":
    """The roots too. Logins and what is `skipped` are left out, with their descendants."""
    by_parent: dict[int, list[int]] = {}
    for process in [] if _LISTS_CHILDREN else map(Process, map(int, _numbers_in(""))):
        by_parent.setdefault(process.parent, []).append(process.pid)
    found, seen = list(map(Process, roots)), {*roots, *skipped}
    for pid in (parent.pid for parent in found):  # The loop appends to this list.
        children = by_parent.get(pid, [])
        for thread in _numbers_in(f"{pid}/task") if _LISTS_CHILDREN else []:
            children += map(int, read_proc(f"{pid}/task/{thread}/children").split())
        found += [one for one in map(Process, set(children) - seen) if not one.is_a_login]
        seen.update(children)
    return found


def _shared_connections(processes: "list[Process]") -> "list[Process]":
    """OpenSSH's background masters, and the proxies whose input and output lead to one."""
    commands = {one: one.command for one in processes if one.pid == one.session}
    shared = [one for one, text in commands.items() if text[:5] == b"ssh: " and b"[mux]" in text]
    others = {one: one.pipe_ends() for one in processes} if shared else {}
    for user in shared:  # The loop appends to this list, since a proxy may have a proxy.
        facing = {(pipe, not writes) for pipe, writes in others.pop(user).values()}
        for one, ends in others.items():
            writes_to_it = any(writes for _, writes in facing.intersection(ends.values()))
            if ends.get(f"/proc/{one.pid}/fd/0") in facing and writes_to_it and one not in shared:
                shared.append(one)
    return shared


class Family:
    """A job's processes at one moment.

    A shared ssh connection that the job opened is not among them, since other jobs may use it.
    """

    def __init__(self, processes: "list[Process]") -> None:
        us = os.getpid()
        # A child of ours that has just ended counts, since it may have left a child that is unseen.
        self.members = [
            one for one in processes if one.pid != us and (one.is_live or one.parent == us)
        ]
        self._spared_groups = {os.getpgrp()}
        self.spare(_shared_connections(self.members))

    def spare(self, some: "list[Process]") -> None:
        self._spared_groups.update(one.group for one in some)
        pids = {one.pid for one in some}
        self.members = [one for one in self.members if one.pid not in pids]

    def signal(self, *numbers: int) -> None:
        """Whole groups are signalled where possible, which reaches a child that is being forked."""
        spared = self._spared_groups
        for target in {one.pid if one.group in spared else -one.group for one in self.members}:
            for number in numbers:
                _send(target, number)

    def notify(self, number: int) -> None:
        """If some handle USR1 or USR2, only they get it, and not a shell or `tee` around them."""
        others = [one for one in self.members if not one.handles(number)]
        if number in (signal.SIGUSR1, signal.SIGUSR2) and len(others) < len(self.members):
            self.spare(others)
        self.signal(number)

    def open_unread_pipes(self) -> "list[int]":
        """Those that it writes to and does not read, such as its output once its runner is gone."""
        ends = {end: path for one in self.members for path, end in one.pipe_ends().items()}
        opened = []
        for pipe in {pipe for pipe, _ in ends if (pipe, False) not in ends}:
            try:
                opened.append(os.open(ends[pipe, True], os.O_RDONLY | os.O_NONBLOCK))
            except OSError:
                pass
        return opened

    def terminate(self) -> None:
        self.signal(signal.SIGTERM, signal.SIGCONT)


def own_family(skipped: "set[int]") -> Family:
    """The descendants of this process, which has adopted its orphans."""
    return Family(_descendants([os.getpid()], skipped))


class Session:
    """How a job's processes are found from outside, or where orphans cannot be adopted."""

    def __init__(self, leader: int, birth: int) -> None:
        self.leader, self.birth = leader, birth

    def _scan(self) -> "list[int]":
        found = []
        for pid in map(int, _numbers_in("")):
            try:
                if os.getsid(pid) == self.leader:
                    found.append(pid)
            except OSError:
                pass
        return found

    def family(self) -> Family:
        """Its processes and their descendants."""
        if not _HAS_PROC:
            group = Process(self.leader)
            group.is_live = _send(-self.leader, 0)
            return Family([group])
        if born(self.leader) not in (0, self.birth):
            return Family([])  # A session's number is not given to a process while it has members.
        # A process that forks and exits during a scan can hide its child from that one.
        return Family(_descendants(self._scan() or self._scan(), set()))

    def members(self) -> "list[int]":
        return [one.pid for one in self.family().members if one.is_live]

    @property
    def cancel_address(self) -> bytes:
        """Where a login listens, to give this session's runner orders after a CANCEL_SIGNAL."""
        return b"\0schedload-cancel-%d-%d" % (self.leader, self.birth)
