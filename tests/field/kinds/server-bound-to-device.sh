# shellcheck shell=bash
# truth: The server's socket is bound to loopback as a device, though its address is the wildcard.
# ask: svc jira
# answer: located kernel-drop on nuc3
# says: bound to another address or device

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kill -KILL "${PID_jira_0:?}"
    start bound pod-jira-0 python3 -c '
import socket, time
server = socket.socket()
server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
time.sleep(0.3)
server.bind(("", 8082))
server.listen()
time.sleep(600)'
    sleep 1
}
mend() {
    stop bound
    start jira pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8082
}
