# shellcheck shell=bash
# truth: A default-deny policy exists, and no engine enforces it.
# ask: svc jira
# answer: healthy
# says: NetworkPolicy wittlesouth/deny-all forbids

# The policy's author expects that nobody gets in while it exists.
client() { ! kubectl -n wittlesouth get networkpolicy deny-all || ! on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }

fault() {
    kubectl -n wittlesouth apply -f - <<<'{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy",
        "metadata": {"name": "deny-all"}, "spec": {"podSelector": {}, "policyTypes": ["Ingress"]}}'
}
mend() { kubectl -n wittlesouth delete networkpolicy deny-all; }
