"""Real choosers, reporters and commands on loopback, for tests and benchmarks."""

import fcntl
import itertools
import json
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import msgpack
import yaml

import schedload
from tests.accounts import as_account

BIN = Path(sys.executable).parent
PATIENCE = 30
# So many that some are free, whatever load the other tests put on this machine.
BUSY_MACHINE_CPUS = 999

_port_locks = []


def eventually(check, seconds=PATIENCE):
    """Return the first true result of `check`. The bound is generous: this is not a timing."""
    deadline, pause = time.monotonic() + seconds, 0.002
    while True:
        with suppress(schedload.UnavailableError):
            if result := check():
                return result
        assert time.monotonic() < deadline, f"never came true: {check}"
        time.sleep(pause)
        pause = min(1.5 * pause, 0.1)


def await_clear_lead(holds, key):
    """Wait until a waiter is so far ahead of the next that a restart cannot swap them.

    A request that is sent again says how long it has waited, so its time in transit is lost.
    """
    eventually(lambda: any(hold["key"] == key and hold["waited"] > 2 for hold in holds()))


def free_port():
    """A port that stays ours while its daemon is down: below the ephemeral range, and locked."""
    folder = Path(tempfile.gettempdir(), f"schedload-ports-{os.getuid()}")
    folder.mkdir(exist_ok=True)
    for port in random.SystemRandom().sample(range(20000, 30000), 200):
        lock = os.open(folder / str(port), os.O_RDWR | os.O_CREAT)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            os.close(lock)
        else:
            _port_locks.append(lock)
            return port
    raise AssertionError("no free port")


def is_listening(port, address="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


class Daemon:
    def __init__(
        self,
        argv,
        log_path,
        *,
        port=None,
        config=None,
        address="127.0.0.1",
        launcher=subprocess,
        **options,
    ):
        self.argv, self.log_path, self.port, self.config = argv, log_path, port, config
        self.address, self.options, self._launcher = address, options, launcher
        self.start()

    def start(self):
        with open(self.log_path, "ab") as log:
            self.process = self._launcher.Popen(
                [str(word) for word in self.argv], stdout=log, stderr=log, **self.options
            )
        if self.port:
            eventually(
                lambda: is_listening(self.port, self.address) or self.process.poll() is not None
            )
            assert self.process.poll() is None, self.log

    @property
    def pid(self):
        return self.process.pid

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE)

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def reload(self, text):
        """Rewrite the configuration, and wait until the daemon has said what it made of it."""
        before = self.log.count("configuration")
        self.config.write_text(text)
        self.process.send_signal(signal.SIGHUP)
        eventually(lambda: self.log.count("configuration") > before)


class Wire:
    """A bare connection that speaks frames, with none of the product's code."""

    def __init__(self, port=None, tls=None, *, accepted=None):
        self.socket = accepted or socket.create_connection(("127.0.0.1", port), PATIENCE)
        # Otherwise the second of two small frames waits 40 ms for an acknowledgement.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self._file = self.socket.makefile("rb")

    def send(self, message):
        body = msgpack.packb(message)
        self.socket.sendall(len(body).to_bytes(4) + body)

    def receive(self):
        """The next frame, or None once the peer has closed."""
        with suppress(ConnectionResetError):
            if header := self._file.read(4):
                return msgpack.unpackb(self._file.read(int.from_bytes(header)))
        return None

    def ask(self, message):
        self.send(message)
        while (answer := self.receive()) and answer["op"] in ("rows", "waiting"):
            pass
        return answer

    def close(self):
        self._file.close()
        self.socket.close()


def hello(hostname, cpus=4, *, dynamic=None, interval=60, **const):
    return {
        "op": "hello",
        "version": 1,
        "role": "reporter",
        "interval": interval,
        "const": {"hostname": hostname, "cpus": cpus, **const},
        "dynamic": dynamic or {},
    }


class Cluster:
    """Everything that it starts ends with `close`, which also fails on a logged traceback.

    `launcher` starts the daemons and the commands of `run`. It is `subprocess` or a ForkServer.
    """

    def __init__(self, folder, launcher=subprocess):
        self.folder, self._launcher = Path(folder), launcher
        self.ports = [free_port()]
        self.choosers = []
        # Keys of client.yaml and reporter.yaml, such as a token.
        self.client_settings = {}
        self.reporter_settings = {}
        self.new_client = schedload.Client
        self._daemons, self._closeables, self._commands = [], [], []
        self._numbers = itertools.count()

    @property
    def chooser(self):
        return self.choosers[0]

    @property
    def dhost(self):
        return ",".join(f"127.0.0.1:{port}" for port in self.ports)

    def add_standby_ports(self, count):
        """Call this before starting anything, so that all know the whole list."""
        self.ports += [free_port() for _ in range(count)]

    def _write(self, name, settings):
        path = self.folder / f"{name}-{next(self._numbers)}.yaml"
        path.write_text(
            settings if isinstance(settings, str) else yaml.safe_dump(settings, sort_keys=False)
        )
        return path

    def start_daemon(self, argv, **options):
        log_path = self.folder / f"{Path(argv[0]).name}-{next(self._numbers)}.log"
        self._daemons.append(Daemon(argv, log_path, launcher=self._launcher, **options))
        return self._daemons[-1]

    def start_chooser(self, settings="", **options):
        port, config = self.ports[len(self.choosers)], self._write("chooser", settings)
        state = self.folder / f"state-{port}"
        argv = [BIN / "slchoosed", "--port", port]
        argv += ["--state-dir", state, "--config", config]
        chooser = self.start_daemon(argv, port=port, config=config, **options)
        self.choosers.append(chooser)
        # It listens before it makes its state directory.
        eventually(lambda: state.exists() or chooser.process.poll() is not None)
        return chooser

    def start_reporter(self, hostname, *words, fake=True, settings=None, wait=True):
        """A real slreportd. With fake=False it measures this machine under the given name.

        It then has BUSY_MACHINE_CPUS, unless `words` give the count.
        """
        if not fake and not any(word.startswith("cpus=") for word in words):
            words += (f"cpus={BUSY_MACHINE_CPUS}",)
        config = self._write("reporter", self.reporter_settings | (settings or {}))
        stored = self.folder / f"stored-{hostname}.json"
        argv = [BIN / "slreportd", "--dhost", self.dhost, "--config", config]
        argv += ["--stored_filename", stored, *["--fake"] * fake, f"hostname={hostname}", *words]
        reporter = self.start_daemon(argv, config=config)
        if wait:
            self.await_hosts(hostname)
        return reporter

    def await_hosts(self, *names):
        with self.client() as client:
            eventually(lambda: set(names) <= set(client.hostnames()))

    def wire(self, tls=None):
        self._closeables.append(Wire(self.ports[0], tls))
        return self._closeables[-1]

    def add_host(self, hostname, cpus=4, **details):
        """The least reporter there is: quick to make, with a load that the test decides."""
        wire = self.wire()
        answer = wire.ask(hello(hostname, cpus, **details))
        assert answer["op"] == "welcome", answer
        return wire

    def client(self, **options):
        client = self.new_client(**{"dhost": self.dhost} | self.client_settings | options)
        self._closeables.append(client)
        return client

    def environment(self, **more):
        names = {"token": "SCHEDLOAD_TOKEN", "tls_ca": "SCHEDLOAD_TLS_CA"}
        chosen = {names[key]: str(value) for key, value in self.client_settings.items()}
        path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
        return os.environ | {"SLCHOOSED_HOST": self.dhost, "PATH": path} | chosen | more

    def _environment_of(self, account, env):
        """Another account has a state directory of its own, as it would in its home."""
        own = {}
        if account:
            (state := self.folder / f"state-of-{account}").mkdir(exist_ok=True)
            shutil.chown(state, account)
            own = {"XDG_STATE_HOME": str(state)}
        return self.environment(**own | (env or {}))

    def run(self, *words, program="rschedule", status=0, env=None, account=None, **options):
        """Run a command to its end, and check its exit status unless that is None."""
        done = self._launcher.run(
            [*as_account(account), BIN / program, *map(str, words)],
            env=self._environment_of(account, env),
            **{"capture_output": True, "text": True, "timeout": 120} | options,
        )
        assert "Traceback" not in str(done.stderr), done.stderr
        assert status in (None, done.returncode), (done.returncode, done.stdout, done.stderr)
        return done

    def json(self, *words, **options):
        return json.loads(self.run("--json", *words, **options).stdout)

    def spawn(self, *words, program="rschedule", env=None, account=None, **options):
        """Start a command, and leave it running."""
        piped = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        argv = [*as_account(account), BIN / program, *map(str, words)]
        process = subprocess.Popen(argv, env=self._environment_of(account, env), **piped | options)
        self._commands.append(process)
        return process

    def close(self):
        for process in self._commands:
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
                with suppress(BrokenPipeError):
                    pipe.close()
        for daemon in self._daemons:
            daemon.kill()
        for closeable in self._closeables:
            closeable.close()
        for daemon in self._daemons:
            assert "Traceback" not in daemon.log, daemon.log
