# shellcheck shell=bash
# truth: A leak of connections holds all of the client's source ports.
# ask: pod redis-0:6379 --from pod/app-0
# answer: ports-exhausted on nuc1
# says: 20000 to 20019
# says: 20 are held by open connections of python3
# pod: redis-0 nuc3 redis

setup() { serve redis pod-redis-0 6379; }
client() { on pod-app-0 "${WORKLOAD[@]}" call 10.5.124.40:6379; }
fault() {
    on pod-app-0 sysctl -q net.ipv4.ip_local_port_range='20000 20019'
    start leak pod-app-0 "${WORKLOAD[@]}" hold 10.5.124.40:6379 20
    until grep -q holding "$DIR/own-leak.log"; do sleep 0.1; done
}
mend() { stop leak; }
