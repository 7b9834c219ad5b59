# shellcheck shell=bash
# truth: The pod has lost its default route, so connect() fails at once for every outside address.
# ask: app pod/app-0 --duration 2s
# answer: inconclusive
# says: found no route

client() {
    on pod-app-0 "${WORKLOAD[@]}" call 10.5.124.202:8082
    on pod-app-0 "${WORKLOAD[@]}" call "$(cat "$DIR/own-far"):80"
}
setup() {
    on far hostname -I | cut -d' ' -f1 >"$DIR/own-far"
    on pod-app-0 ip route replace 10.5.0.0/16 via 10.5.122.1
}
fault() { on pod-app-0 ip route del default; }
mend() { on pod-app-0 ip route add default via 10.5.122.1; }
