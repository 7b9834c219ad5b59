# shellcheck shell=bash
# truth: An Ingress sends /api to a working Service that does not have that path, and answers 404.
# ask: request http://10.10.0.240/api
# answer: inconclusive
# says: Ingress wittlesouth/console
# says: docs-0
# pod: traefik-0 nuc1 traefik
# pod: docs-0 nuc2 docs

setup() {
    mkdir -p "$DIR/own-docs"
    start docs pod-docs-0 python3 -m http.server --directory "$DIR/own-docs" 8082
    kubectl -n wittlesouth create service clusterip docs --tcp 8082:8082
    ingress /api jira
}

client() { on client "${FETCH[@]}" http://10.10.0.240/api; }
fault() { route /api docs; }
mend() { route /api jira; }
