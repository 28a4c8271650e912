"""Variables that a job gets unless its user has set them. docs/jobs.md lists them."""

import os

from schedload._jobs.wrapper import programs

# The others fall back on the first. So if the user has set that, none is set.
THREAD_COUNTS = (
    b"OMP_NUM_THREADS", b"MKL_NUM_THREADS", b"OPENBLAS_NUM_THREADS", b"BLIS_NUM_THREADS",
    b"NUMEXPR_NUM_THREADS", b"VECLIB_MAXIMUM_THREADS",
)  # fmt: skip
JAX_FRACTION, TORCH_SETTINGS = b"XLA_PYTHON_CLIENT_MEM_FRACTION", b"PYTORCH_CUDA_ALLOC_CONF"
# A variable is left alone if the user has set this other one.
_RIVALS = {
    JAX_FRACTION: b"XLA_CLIENT_MEM_FRACTION",
    TORCH_SETTINGS: b"PYTORCH_ALLOC_CONF",
    **dict.fromkeys(THREAD_COUNTS, THREAD_COUNTS[0]),
}
# These start a process for each CPU. Each is one or two whole words of a command.
_LAUNCHERS = (
    b"torchrun", b"torch.distributed.run", b"torch.distributed.launch", b"accelerate launch",
    b"deepspeed", b"horovodrun", b"mpirun", b"mpiexec", b"ray start", b"dask worker",
    b"dask-worker", b"distributed.cli.dask_worker", b"distributed.cli.dask_spec",
)  # fmt: skip
_TO_SPACES = bytes.maketrans(b"'\"`;&|()\\", b" " * 9)
_SCRIPT_BYTES, _MOST_WORDS = 65536, 32
_SHELLS = (b"sh", b"bash", b"dash", b"zsh", b"ksh", b"csh", b"tcsh")
# An older PyTorch refuses to start with a setting that it does not know.
_TORCH_CHECK = (
    "import importlib.metadata as m;"
    "assert tuple(map(int, m.version('torch').split('.')[:2])) >= (2, 10)"
)
_CHECK_SECONDS = 20


def _head(path: bytes) -> bytes:
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return file.read(_SCRIPT_BYTES)
    except OSError:
        pass
    return b""


def _interpreted(words: "list[bytes]", path: bytes) -> "list[bytes]":
    """The command as the kernel runs it: a script comes after its interpreter."""
    program = next(iter(programs.find(words[0], path)), words[0])
    line = _head(program).partition(b"\n")[0]
    before = line[2:].split() if line.startswith(b"#!") else []
    if before[1:] and before[0].endswith(b"/env"):
        before = programs.find(before[1], path)[:1] + before[2:]
    return [*before, program, *words[1:]]


def _code(path: bytes) -> bytes:
    lines = _head(path).splitlines()
    return b" ".join(line for line in lines if not line.lstrip().startswith(b"#"))


def _unsuitable_counts(words: "list[bytes]") -> "tuple[bytes, ...]":
    """Judged by the command and the scripts that it names."""
    command = b" ".join(words)
    names = command.translate(_TO_SPACES).split()[:_MOST_WORDS]
    scripts = {name for name in names if name.endswith(b".sh")}
    if os.path.basename(words[0]) in _SHELLS:
        scripts.update([word for word in words[1:] if not word.startswith(b"-")][:1])
    shell = b" ".join([command, *map(_code, scripts)])
    text = b" %s " % b" ".join(shell.translate(_TO_SPACES).replace(b"/", b" ").split())
    if any(b" %s " % launcher in text for launcher in _LAUNCHERS):
        return THREAD_COUNTS
    python = b" ".join(_code(name) for name in names if name.endswith(b".py"))
    # What follows each mention, as in `NAME=1` or `environ["NAME"] = "1"`.
    values = (shell + python).translate(None, b"'\"] =").split(THREAD_COUNTS[0])[1:]
    return THREAD_COUNTS[1:] if any(value[:1].isdigit() for value in values) else ()


def _has_new_torch(program: bytes, environment: "dict[bytes, bytes]") -> bool:
    """Only if the job is itself Python. A shell script may go on to any other."""
    import subprocess

    if not os.path.basename(program).startswith(b"python"):
        return False
    nowhere = subprocess.DEVNULL
    try:
        return not subprocess.call(
            [program, "-c", _TORCH_CHECK],
            stdin=nowhere,
            stdout=nowhere,
            stderr=nowhere,
            env=environment,
            timeout=_CHECK_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False


def to_add(
    defaults: "dict[bytes, bytes]", environment: "dict[bytes, bytes]", words: "list[bytes]"
) -> "dict[bytes, bytes]":
    """Those that apply to this command. SCHEDLOAD_DEFAULTS keeps them from the job's own jobs."""
    added = {
        name: value
        for name, value in defaults.items()
        if name not in environment and _RIVALS.get(name) not in environment
    }
    if THREAD_COUNTS[0] in added or TORCH_SETTINGS in added:
        words = _interpreted(words, environment[b"PATH"])
    for name in _unsuitable_counts(words) if THREAD_COUNTS[0] in added else ():
        added.pop(name, None)
    if TORCH_SETTINGS in added and not _has_new_torch(words[0], environment):
        del added[TORCH_SETTINGS]
    if added:
        added[b"SCHEDLOAD_DEFAULTS"] = b" ".join(map(b"=".join, added.items()))
    return added
