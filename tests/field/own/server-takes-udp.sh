# shellcheck shell=bash
# truth: A Service's port is TCP by default, and its server takes UDP there and has another port for metrics.
# ask: svc jira
# answer: not-listening on nuc3
# says: takes only UDP
# says: protocol: UDP
# afterwards: inconclusive

protocol() { kubectl -n wittlesouth patch service jira --type=json -p "[{\"op\":\"replace\",\"path\":\"/spec/ports/0/protocol\",\"value\":\"$1\"}]"; }
setup() {
    kill "${PID_jira_0:?}"
    start game pod-jira-0 "$LAB" serve game --echo 0.0.0.0:8082 --tcp 0.0.0.0:9100
    protocol UDP
}
client() { in_pod shell-0 bash -ec 'exec 3<>/dev/udp/100.64.148.66/8082; echo hello >&3; timeout 1 head -c 5 <&3'; }
fault() { protocol TCP; }
mend() { protocol UDP; }
