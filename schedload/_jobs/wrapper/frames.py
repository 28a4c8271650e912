"""Frames between a submitter and its wrapper: a kind, a job's number, a length and a body."""

# Whatever comes before this is output of the login shell, and is skipped.
GREETING = b"\0schedload wrapper\0"
# The number of a frame that is about no one job. Settings with it apply to every later job.
LOGIN = 0

# To the runner: settings, in any order. NULs separate the items of ARGUMENTS and VARIABLES.
ARGUMENTS, VARIABLES, DIRECTORY, UMASK, LIMITS, CPU_SET, TIMEOUT, RECEIPT, OUTPUT_DIR = range(1, 10)
# LOG detaches the job. NO_INPUT says that no INPUT will come. PATH_HINT is a warning for a 127.
LOG, NO_INPUT, PATH_HINT = range(10, 13)
# To the runner. GO may name the reporter's socket, its user and the job.
PREPARE, GO = 13, 14
# To the runner. WINDOW before the go asks for a terminal. An empty INPUT ends the input.
WINDOW, INPUT, SIGNAL, CLOSE, STOP = range(15, 20)
# From the runner. FILE names the file to which the FILE_DATA after it belong.
READY, UNFIT, STDOUT, STDERR, INPUT_TAKEN, ALIVE, FILE, FILE_DATA, WARNING, EXIT = range(20, 30)
DETACHED = 30
# Errands. Each is answered by DONE or UNFIT.
CANCEL, READ, DONE, ENTER = range(31, 35)
# To the runner: variables, in place of those of its own environment.
INHERITED = 35
# From the runner, in place of UNFIT: the job's directory cannot be entered.
NO_DIRECTORY = 36

CHUNK = 65536
# From TERM to KILL; and how long a job's leftover processes may go on.
GRACE_SECONDS = 2


def frame(kind: int, body: bytes = b"", number: int = LOGIN) -> bytes:
    return (kind << 64 | number << 32 | len(body)).to_bytes(9, "big") + body


def take_frame(buffer: bytearray) -> "tuple[int, bytes, int] | None":
    """The arguments of `frame`, if a whole one has arrived."""
    if len(buffer) < 9:
        return None
    header = int.from_bytes(buffer[:9], "big")
    end = 9 + (header & 0xFFFFFFFF)
    if len(buffer) < end:
        return None
    body = bytes(buffer[9:end])
    del buffer[:end]
    return header >> 64, body, header >> 32 & 0xFFFFFFFF
