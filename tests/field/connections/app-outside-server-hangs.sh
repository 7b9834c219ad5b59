# shellcheck shell=bash
# truth: shop.example reads each request and answers none. From the cluster, lost answers would look the same.
# ask: app pod/app-0 --duration 5s
# answer: located silent-backend
# says: shop.example:7000
# says: too large for a link

setup() { serve shop far 7000; }
client() { in_pod app-0 "${WORKLOAD[@]}" call shop.example:7000; }
fault() {
    stop shop
    serve shop far 7000 hang
}
mend() {
    stop shop
    serve shop far 7000
}
