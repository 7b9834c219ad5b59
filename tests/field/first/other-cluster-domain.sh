# shellcheck shell=bash
# report: https://github.com/kubernetes/kubernetes/issues/21271
# truth: The cluster's DNS domain is not cluster.local, and the client asks for the Service under cluster.local; using the cluster's own domain in the name mended it.
# ask: addr jira.wittlesouth.svc.cluster.local:8082 --from pod/app-0
# answer: dns-name-unknown
# afterwards: dns-name-unknown
# says: .svc.home.internal

setup() { echo cluster.local >"$DIR/own-domain"; }

client() { in_pod app-0 "${FETCH[@]}" "http://jira.wittlesouth.svc.$(cat "$DIR/own-domain"):8082/"; }

fault() {
    local file text
    for file in "$DIR"/pod-*/resolv.conf; do
        text=$(<"$file")
        echo "${text//cluster.local/home.internal}" >"$file"
    done
    restart_dns 's/cluster.local/home.internal/'
}

mend() { echo home.internal >"$DIR/own-domain"; }
