"""Connecting as an account, by docs/protocol.md and with none of the product's code."""

import os
import socket
import ssl
from contextlib import closing
from pathlib import Path

import msgpack

from tests.accounts import acting_as
from tests.daemons import PATIENCE, Wire

# A command with this in its environment is on another machine, as far as vouching goes.
ELSEWHERE = {"SCHEDLOAD_BOOT_ID": "another-machine"}


def machine():
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip().replace("-", "")
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def ticket_from(name, account, challenge, certificate):
    with socket.socket(socket.AF_UNIX) as reporter:
        reporter.settimeout(PATIENCE)
        with acting_as(account):
            reporter.connect("\0" + name)
        body = msgpack.packb({"op": "vouch", "challenge": challenge, "certificate": certificate})
        reporter.sendall(len(body).to_bytes(4) + body)
        return msgpack.unpackb(reporter.recv(4096)[4:]) | {"socket": name}


def wire_of(cluster, account=None):
    tls_ca = cluster.client_settings.get("tls_ca")
    context = tls_ca and ssl.create_default_context(cafile=tls_ca)
    with acting_as(account):
        plain = socket.socket()
    plain.settimeout(PATIENCE)
    plain.connect(("127.0.0.1", cluster.ports[0]))
    cluster._closeables.append(Wire(tls=context, accepted=plain))
    return cluster._closeables[-1]


def challenged(cluster, **hello):
    """A connection with the shared token, its challenge, and the chooser's certificate."""
    wire, token = wire_of(cluster), cluster.client_settings["token"]
    first = {"op": "hello", "version": 1, "role": "client", "token": token, "machine": machine()}
    challenge = wire.ask(first | hello)
    assert challenge["op"] == "challenge", challenge
    return wire, challenge, wire.socket.getpeercert(binary_form=True)


def greet(cluster, account=None, **hello):
    """A connection and the answer to its hello. With credentials, an account gets a ticket."""
    if account and cluster.client_settings:
        wire, challenge, certificate = challenged(cluster, **hello)
        (name, _), *_ = challenge["sockets"]
        return wire, wire.ask(ticket_from(name, account, challenge["challenge"], certificate))
    wire, token = wire_of(cluster, account), cluster.client_settings.get("token")
    return wire, wire.ask({"op": "hello", "version": 1, "role": "client", "token": token} | hello)


def ask(cluster, request, account=None, **hello):
    """The last frame of the answer, or the refusal of the hello."""
    wire, answer = greet(cluster, account, **hello)
    with closing(wire):
        if answer["op"] == "welcome":
            wire.send(request)
            while (answer := wire.receive())["op"] not in ("ok", "error"):
                row = answer.get("rows", [None])[0]
                if type(row) is dict and row.get("op") == "error":
                    return row
        return answer
