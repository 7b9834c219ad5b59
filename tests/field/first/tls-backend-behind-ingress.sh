# shellcheck shell=bash
# report: https://github.com/neuvector/neuvector/issues/1702
# truth: The pod serves TLS on the port to which the ingress controller speaks plain HTTP, so the controller answers with an error; turning the pod's TLS off mended it.
# ask: request http://10.10.0.240/console
# answer: located http-error
# says: do not answer plain HTTP
# pod: traefik-0 nuc1 traefik

setup() { ingress /console jira; }

client() { on client "${FETCH[@]}" http://10.10.0.240/console; }

fault() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=jira \
        -keyout "$DIR/own-jira.crt.key" -out "$DIR/own-jira.crt"
    cat >"$DIR/own-jira.cfg" <<EOF
frontend web
    mode http
    timeout client 5s
    bind :8082 ssl crt $DIR/own-jira.crt
    http-request return status 200
EOF
    kill -KILL "${PID_jira_0:?}"
    sleep 0.2
    start jira pod-jira-0 haproxy -db -f "$DIR/own-jira.cfg"
    on pod-jira-0 "${FETCH[@]}" --insecure --retry 5 --retry-connrefused https://127.0.0.1:8082/
}

mend() {
    stop jira
    sleep 0.2
    start jira pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8082
}
