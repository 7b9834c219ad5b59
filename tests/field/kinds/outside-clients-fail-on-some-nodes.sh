# shellcheck shell=bash
# truth: Under externalTrafficPolicy Local, outside clients fail on the nodes without a pod.
# ask: svc jira
# answer: healthy
# says: Outside clients fail on nuc1 and nuc2
# says: externalTrafficPolicy: Cluster

policy() { kubectl -n wittlesouth patch service jira -p "{\"spec\": {\"externalTrafficPolicy\": \"$1\"}}"; }

client() { on client "${FETCH[@]}" http://10.10.0.11:32760/ && on client "${FETCH[@]}" http://10.10.0.12:32760/; }
fault() {
    policy Local
    while on client "${FETCH[@]}" http://10.10.0.12:32760/; do sleep 0.1; done
}
mend() { policy Cluster; }
