# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The agent on the client's node is dead, and a Service has been added since.
# needs: LAB_CILIUM
# shares: in_place_of_kube_proxy
# ask: addr 100.64.0.77:8082 --from pod/app-0
# answer: missing-service-rules on nuc1
# says: delete pod cilium-nuc1

# shellcheck source=../cilium.sh
. "$FIELD/cilium.sh"

client() { if [[ -e $DIR/own-renamed ]]; then call_jira 100.64.0.77; else call_jira jira; fi; }
fault() {
    stop_cilium nuc1
    kubectl -n wittlesouth create --validate=false -f - <<<'{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "fresh"},
        "spec": {"clusterIP": "100.64.0.77", "selector": {"app": "jira"}, "ports": [{"port": 8082}]}}'
    touch "$DIR/own-renamed"
}
mend() { mend_cilium; }
