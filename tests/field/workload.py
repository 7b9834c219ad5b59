"""Servers and clients for the scripts about real connections. A client's exit status says whether its calls worked."""

import resource
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from typing import Callable

TIMEOUT = 1.5
REQUEST = b"GET / HTTP/1.0\r\n\r\n"


def answer_each(client: socket.socket, answer: Callable[[socket.socket], object]) -> None:
    with client:
        try:
            while client.recv(4096):
                answer(client)
        except OSError:
            pass


def serve(port: str, manner: str = "answer", file_limit: str = "") -> None:
    """`hang` reads and never answers, which is also what the server of a one-way protocol does."""
    answers: dict[str, Callable[[socket.socket], object]] = {
        "answer": lambda client: client.sendall(b"ok\n"),
        "hang": lambda client: None,
        "hold": lambda client: (time.sleep(2.5), client.sendall(b"ok\n")),
    }
    server = socket.create_server(("", int(port)))
    if file_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (int(file_limit), 4096))
    while True:
        try:
            Thread(target=answer_each, args=(server.accept()[0], answers[manner])).start()
        except OSError:
            time.sleep(0.1)


def connect(target: str, timeout: float = TIMEOUT) -> socket.socket:
    host, port = target.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout)


def ask(connection: socket.socket) -> None:
    connection.sendall(REQUEST)
    if not connection.recv(1 << 16):
        raise ConnectionError("no answer")


def call(target: str) -> None:
    with connect(target) as connection:
        ask(connection)


def call_twice(target: str, idle_seconds: str = "2") -> None:
    """As a pool does, on one connection."""
    with connect(target) as connection:
        ask(connection)
        time.sleep(float(idle_seconds))
        ask(connection)


def fill_window(target: str, path: str) -> None:
    """The lab has no delay to time a transfer by, so this checks how much of one can be under way."""
    with connect(target) as connection:
        connection.sendall(REQUEST.replace(b"/", path.encode(), 1))
        time.sleep(0.3)
        if len(connection.recv(1 << 20)) < 16 << 10:
            raise ConnectionError("it gets little in each round trip")


def hold(target: str, count: str) -> None:
    connections = [connect(target) for _ in range(int(count))]
    print(f"holding {len(connections)}", flush=True)
    time.sleep(3600)


def hold_both_ends(count: str) -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = socket.create_server(("127.0.0.1", 0))
    ends = [(socket.create_connection(server.getsockname()), server.accept()) for _ in range(int(count))]
    print(f"holding {len(ends)}", flush=True)
    time.sleep(3600)


def checkout(redis: str = "redis:6379") -> None:
    """One round of an application that has four dependencies."""
    with ThreadPoolExecutor() as threads:
        calls = [threads.submit(call, target) for target in ("jira:8082", "db.prod:5432", redis)]
        calls.append(threads.submit(call_twice, "shop.example:7000"))
    for each in calls:
        each.result()


def quiet_protocols(host: str) -> None:
    """An idle pool, a one-way stream, single messages and long polls, on ports 7001 to 7004 and for ever."""
    pool = [connect(f"{host}:7001") for _ in range(3)]
    for connection in pool:
        ask(connection)
    stream, poll = connect(f"{host}:7002"), connect(f"{host}:7004", 10)

    def keep_polling() -> None:
        while True:
            ask(poll)

    Thread(target=keep_polling).start()
    while True:
        stream.sendall(b"calls:1|c\n")
        with connect(f"{host}:7003") as connection:
            connection.sendall(b"a line for the log\n")
        time.sleep(0.3)


def datagrams(target: str) -> None:
    host, port = target.rsplit(":", 1)
    sender = socket.socket(type=socket.SOCK_DGRAM)
    sender.connect((host, int(port)))
    while True:
        try:
            sender.send(b"calls:1|c")
        except OSError:
            pass
        time.sleep(0.1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
