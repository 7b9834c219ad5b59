# shellcheck shell=bash
# truth: The server was killed for its memory, and waits to be restarted.
# ask: pod jira-0:8082
# answer: not-listening on nuc3
# says: has crashed (CrashLoopBackOff)
# says: status 137 (OOMKilled)
# says: --logs all quotes it

setup() { start kubelet nuc3 "$LAB" serve kubelet --tcp 0.0.0.0:10250; }
client() { in_pod shell-0 "${FETCH[@]}" http://10.5.124.202:8082; }
fault() {
    kill "${PID_jira_0:?}"
    kubectl -n wittlesouth patch pod jira-0 --subresource=status --type=merge -p '{"status":{"conditions":[{"type":"Ready","status":"False"}],
        "containerStatuses":[{"name":"main","image":"none","imageID":"","ready":false,"restartCount":3,
        "state":{"waiting":{"reason":"CrashLoopBackOff"}},"lastState":{"terminated":{"exitCode":137,"reason":"OOMKilled"}}}]}}'
}
mend() { start again pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8082; }
