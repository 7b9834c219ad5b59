# shellcheck shell=bash
# truth: A proxy still has the address of a pod that has been deleted, and gives its clients 504s.
# ask: watch pod app-0 --duration 5s
# answer: deleted-pod
# says: pod app-0 (haproxy)
# says: 10.5.124.40:6379
# says: real connections from
# says: , over 
# pod: redis-0 nuc3 redis

proxy_to() {
    printf 'listen web\nmode http\nbind :8080\ntimeout connect 1s\ntimeout client 5s\ntimeout server 5s\nretries 0\nserver one %s\n' "$1" >"$DIR/own-proxy.cfg"
    start proxy pod-app-0 haproxy -db -f "$DIR/own-proxy.cfg"
}

setup() {
    start redis pod-redis-0 "$LAB" serve redis-0 --tcp 0.0.0.0:6379
    proxy_to 10.5.124.40:6379
}
client() { on nuc1 "${FETCH[@]}" "http://$(address_of app-0):8080/"; }
fault() {
    on pod-redis-0 ip link del eth0
    kubectl -n wittlesouth delete pod redis-0
}
mend() {
    stop proxy
    proxy_to 100.64.148.66:8082
}
