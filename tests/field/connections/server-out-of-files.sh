# shellcheck shell=bash
# truth: The server has as many files open as it may, so its connections wait in the accept queue.
# ask: addr 10.5.124.40:6379
# answer: file-limit on nuc3
# says: in its accept queue
# says: has 12 files open, and may have 12
# pod: redis-0 nuc3 redis

setup() { serve redis pod-redis-0 6379 answer 12; }
client() { on pod-app-0 "${WORKLOAD[@]}" call 10.5.124.40:6379; }
fault() {
    start leak pod-app-0 "${WORKLOAD[@]}" hold 10.5.124.40:6379 12
    sleep 2.5
}
mend() { stop leak; }
