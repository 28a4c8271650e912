"""A stand-in for ssh, which needs no server: python ssh_stand_in.py HOME HOST COMMAND...

Every host is this machine, except `down-*`. As after a real login, the command has a session of its
own and a bare environment, and its streams close if this process is killed.
"""

import os
import pwd
import signal
import sys
import threading

SSH_FAILED = 255


def copy(source, target):
    try:
        while data := os.read(source, 65536):
            while data:
                data = data[os.write(target, data) :]
    except OSError:
        pass  # One end has gone. Closing both tells the other.
    os.close(source)
    os.close(target)


def log_in(home, host, *words):
    if host.startswith("down-"):
        print(f"ssh: connect to host {host} port 22: Connection refused", file=sys.stderr)
        return SSH_FAILED
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    user = pwd.getpwuid(os.getuid()).pw_name
    path = f"{os.path.dirname(sys.executable)}:{os.defpath}"
    os.chdir(home)
    (its_stdin, stdin), (stdout, its_stdout), (stderr, its_stderr) = (os.pipe() for _ in range(3))
    theirs = (its_stdin, its_stdout, its_stderr)
    pid = os.posix_spawn(
        "/bin/sh",
        ["sh", "-c", " ".join(words)],
        {"HOME": home, "PATH": path, "SHELL": "/bin/sh", "USER": user, "LOGNAME": user},
        file_actions=[(os.POSIX_SPAWN_DUP2, one, number) for number, one in enumerate(theirs)],
        setsid=True,
        setsigdef=(signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGPIPE, signal.SIGXFSZ),
    )
    for descriptor in theirs:
        os.close(descriptor)
    threading.Thread(target=copy, args=(0, stdin), daemon=True).start()
    errors = threading.Thread(target=copy, args=(stderr, os.dup(2)))
    errors.start()
    copy(stdout, os.dup(1))
    errors.join()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return status if status >= 0 else SSH_FAILED


if __name__ == "__main__":
    os._exit(log_in(*sys.argv[1:]))
