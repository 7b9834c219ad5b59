# shellcheck shell=bash
# truth: Every node has lost its routes to the other nodes' pods, so their packets take the default route. Nothing shows whether the nodes or that gateway were meant to have them.
# ask: svc jira
# answer: located lost-between-nodes
# says: The routes to the other nodes' pods are missing
# says: default via 10.10.0.1
# world: no-overlay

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
