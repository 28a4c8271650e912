"""Frames between a submitter and its wrapper: a kind, a 4-byte length and that many bytes."""

# Whatever comes before this is output of the login shell, and is skipped.
GREETING = b"\0schedload wrapper\0"

# To the runner, before the job starts. The settings may come in any order. LOG detaches the job,
# and REUSE keeps the runner for another. GO may name the reporter's socket, its user and the job.
ARGUMENT, VARIABLE, DIRECTORY, CPU_SET, TIMEOUT, RECEIPT, OUTPUT_DIR, LOG, REUSE = range(1, 10)
PREPARE, GO = 10, 11
# To the runner. WINDOW before the go asks for a terminal. An empty INPUT ends the input.
WINDOW, INPUT, SIGNAL, CLOSE, STOP = range(12, 17)
# From the runner. FILE names the file to which the FILE_DATA after it belong.
READY, UNFIT, STDOUT, STDERR, INPUT_TAKEN, ALIVE, FILE, FILE_DATA, WARNING, EXIT = range(17, 27)
DETACHED = 27
# Errands. Each is answered by DONE or UNFIT.
CANCEL, READ, DONE = range(28, 31)

CHUNK = 65536
# From TERM to KILL; and how long a job's leftover processes may go on.
GRACE_SECONDS = 2


def frame(kind: int, body: bytes = b"") -> bytes:
    return bytes([kind]) + len(body).to_bytes(4, "big") + body


def take_frame(buffer: bytearray) -> "tuple[int, bytes] | None":
    end = 5 + int.from_bytes(buffer[1:5], "big")
    if len(buffer) < end:
        return None
    taken = buffer[0], bytes(buffer[5:end])
    del buffer[:end]
    return taken
