"""The four ways to submit a job, behind one adapter each. The submitter is always a process.

An adapter takes the job's shell script and the library's keywords. `variables` are the submitter's.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

# A generous bound, but less than the default time between TERM and KILL.
BEFORE_THE_DEFAULT_GRACE = 25

_LIBRARY = """
import json, subprocess, sys, schedload
method, argv, keywords = json.loads(sys.argv[1])
keywords |= dict(stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)
try:
    with schedload.Client() as farm:
        done = getattr(farm, method)(argv, **keywords)
        done = done.result() if method == "submit" else done
except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
    done = error
except schedload.Error as error:
    print(error, file=sys.stderr)
    sys.exit(2 if isinstance(error, schedload.UsageError) else 1)
code = getattr(done, "returncode", 124)
status = code if code >= 0 else 128 - code
print(json.dumps([status, done.stdout, done.stderr], default=bytes.decode))
sys.exit(isinstance(done, Exception))
"""


@dataclass
class Result:
    succeeded: bool  # By the submitter's exit status, or because the library raised nothing.
    said: str  # The submitter's messages, and the job's stderr.
    status: int | None = None  # As `run` gives it. None if the job has no status.
    stdout: str = ""
    stderr: str = ""


def _options(keywords):
    for name, value in keywords.items():
        flag = name.replace("_", "-")
        if name == "env":
            yield from (f"--env={variable}={text}" for variable, text in value.items())
        elif isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        else:
            yield f"--{flag}={value}"


class Submitter:
    usage_status = 2

    def __init__(self, cluster, script, variables=None, **keywords):
        self._cluster, self._name = cluster, f"job-{os.urandom(4).hex()}"
        Path(self._name).write_text(script + "\n")
        self.process = self._start(["/bin/sh", self._name], keywords, variables or {})

    def _spawn(self, *words, variables, **options):
        options |= {"stdin": subprocess.DEVNULL, "start_new_session": True}
        return self._cluster.spawn(*words, env=variables, **options)

    def result(self):
        """Wait for the submitter's end, and for its pipes to close."""
        stdout, stderr = self.process.communicate(timeout=BEFORE_THE_DEFAULT_GRACE)
        assert "Traceback" not in stderr, stderr
        result = Result(self.process.returncode == 0, stderr, *self._ending(stdout, stderr))
        if result.stderr != stderr:
            result.said += result.stderr
        return result

    def give_time_to_fail(self, seconds):
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)


class Run(Submitter):
    usage_status = 125

    def _start(self, argv, keywords, variables):
        return self._spawn("run", *_options(keywords), "--", *argv, variables=variables)

    def _ending(self, stdout, stderr):
        return () if self.process.returncode == 125 else (self.process.returncode, stdout, stderr)


class Batch(Submitter):
    def _start(self, argv, keywords, variables):
        Path(f"{self._name}.txt").write_text(f"exec {' '.join(argv)}\n")
        return self._spawn("batch", f"{self._name}.txt", *_options(keywords), variables=variables)

    def _ending(self, stdout, stderr):
        folder = Path(f"{self._name}.txt.out")
        if not (ends := logged_ends(folder)) or ends[-1]["status"] is None:
            return ()
        assert (ends[-1]["outcome"] == "ok") == (self.process.returncode == 0), ends
        outputs = (folder / f"{ends[-1]['output']}.{stream}" for stream in ("out", "err"))
        return ends[-1]["status"], *(path.read_text() for path in outputs)


class ClientRun(Submitter):
    method = "run"

    def _start(self, argv, keywords, variables):
        call = json.dumps([self.method, argv, keywords])
        return self._spawn("-c", _LIBRARY, call, program=sys.executable, variables=variables)

    def _ending(self, stdout, stderr):
        if not stdout:
            return ()
        status, *outputs = json.loads(stdout)
        return status, *(output or "" for output in outputs)


class Submit(ClientRun):
    method = "submit"


INTERFACES = {"run": Run, "batch": Batch, "Client.run": ClientRun, "submit": Submit}


def logged_ends(folder="jobs.out"):
    """The `end` records of a batch's job log, less any that a kill has torn."""
    ends = []
    with suppress(FileNotFoundError):
        for line in Path(folder, "joblog.jsonl").read_text().splitlines():
            with suppress(json.JSONDecodeError):
                ends += [record] if (record := json.loads(line)).get("event") == "end" else []
    return ends
