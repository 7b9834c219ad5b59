"""Hands pods' network namespaces to a ztunnel, as istio-cni does: istio_cni.py SOCKET NETNS_PREFIX POD:ACCOUNT..."""

import os
import pathlib
import signal
import socket
import sys

ADD_WORKLOAD: int = 1
SNAPSHOT_SENT: int = 3


def field(number: int, value: bytes) -> bytes:
    """A protocol buffer's field of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(value)]) + value


def main(path: str, prefix: str, *members: str) -> None:
    pathlib.Path(path).unlink(missing_ok=True)
    server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    server.bind(path)
    server.listen()
    ztunnel = server.accept()[0]
    ztunnel.recv(1024)
    for member in members:
        pod, account = member.encode().split(b":")
        workload = field(1, pod) + field(2, field(1, pod) + field(2, b"wittlesouth") + field(3, account))
        socket.send_fds(ztunnel, [field(ADD_WORKLOAD, workload)], [os.open(prefix + pod.decode(), os.O_RDONLY)])
        acknowledgement = ztunnel.recv(1024)
        assert acknowledgement == field(1, b""), acknowledgement
    ztunnel.send(field(SNAPSHOT_SENT, b""))
    ztunnel.recv(1024)
    print("handed over", flush=True)
    signal.pause()


main(*sys.argv[1:])
