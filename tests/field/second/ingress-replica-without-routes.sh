# shellcheck shell=bash
# report: https://github.com/traefik/traefik/issues/13390
# truth: One replica of the ingress controller, traefik-1, could not reach the API when it started and loaded no routes, yet it is ready and answers its share of the requests with 404; restarting that pod mended it.
# ask: request http://10.10.0.240/tickets --from here
# answer: located http-error
# says: pod traefik-1
# says: has not loaded the routes
# pod: traefik-0 nuc1 traefik
# pod: traefik-1 nuc2 traefik

# controller POD KUBECONFIG
controller() {
    [[ ! -e $DIR/own-$1.pid ]] || { stop "$1" && sleep 0.2; }
    start "$1" "pod-$1" env KUBECONFIG="$2" traefik --entrypoints.web.address=:8000 --ping --global.checknewversion=false \
        --providers.kubernetesingress.ingressendpoint.publishedservice=wittlesouth/edge
    on "pod-$1" "${FETCH[@]}" --retry 20 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080/ping
}

setup() {
    kubectl -n wittlesouth label pod traefik-0 traefik-1 app.kubernetes.io/name=traefik
    kubectl -n wittlesouth apply -f - <<EOF
apiVersion: v1
kind: Service
metadata: {name: edge}
spec: {type: LoadBalancer, selector: {app: traefik}, ports: [{port: 80, targetPort: 8000}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: tickets}
spec:
  rules: [{http: {paths: [{path: /tickets, pathType: Prefix, backend: {service: {name: jira, port: {number: 8082}}}}]}}]
EOF
    kubectl -n wittlesouth patch svc edge --subresource status --type merge \
        -p '{"status": {"loadBalancer": {"ingress": [{"ip": "10.10.0.240"}]}}}'
    on nuc1 ip addr add 10.10.0.240/32 dev eth0
    for pod in traefik-0 traefik-1; do controller "$pod" "$KUBECONFIG"; done
}

client() { for _ in {1..16}; do on client "${FETCH[@]}" http://10.10.0.240/tickets || return; done; }

# The report's process never recovered from a passing outage. This one would, so it gets an address that nobody has.
fault() {
    sed 's/10\.10\.0\.88/10.10.0.89/' "$KUBECONFIG" >"$DIR/own-unreachable.kubeconfig"
    controller traefik-1 "$DIR/own-unreachable.kubeconfig"
}

mend() { controller traefik-1 "$KUBECONFIG"; }
