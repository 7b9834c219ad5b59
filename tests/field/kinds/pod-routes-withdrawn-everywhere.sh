# shellcheck shell=bash
# truth: Every node has lost its routes to the other nodes' pods, so their packets take the default route.
# ask: svc jira
# answer: misrouted on nuc1 and nuc2 and nuc3
# says: default via 10.10.0.1
# world: no-overlay
# known failure: it is located between the nodes

# routes add|del
routes() {
    local node peer
    for node in 1 2 3; do
        for peer in 1 2 3; do
            ((node == peer)) || on "nuc$node" ip route "$1" "10.5.$((121 + peer)).0/24" via "10.10.0.1$peer"
        done
    done
}

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { routes del; }
mend() { routes add; }
