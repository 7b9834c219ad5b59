# shellcheck shell=bash
# truth: The Service tells Traefik to speak TLS to a backend that speaks none.
# ask: request http://10.10.0.240/boards --from here
# answer: located http-error
# says: first record does not look like a TLS handshake
# says: Could be: The error that pod traefik-0 has logged
# says: Service wittlesouth/jira has the annotation `traefik.ingress.kubernetes.io/service.serversscheme: https`
# pod: traefik-0 nuc1 traefik

setup() {
    ingress /boards jira
    ln -s "$DIR/own-traefik.log" "$DIR/own-traefik-0.log"
    serve_logs nuc1
}

client() { on client "${FETCH[@]}" http://10.10.0.240/boards; }
fault() { kubectl -n wittlesouth annotate svc jira traefik.ingress.kubernetes.io/service.serversscheme=https; }
mend() { kubectl -n wittlesouth annotate svc jira traefik.ingress.kubernetes.io/service.serversscheme-; }
