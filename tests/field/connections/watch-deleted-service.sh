# shellcheck shell=bash
# truth: The Service of redis has been deleted.
# ask: watch pod app-0 --duration 7s
# answer: dns-name-unknown
# says: The name redis does not exist
# pod: redis-0 nuc3 redis

setup() { dependencies; }
client() { checkout; }
fault() {
    kubectl -n wittlesouth delete service redis
    # Their caches would keep the name for a while.
    restart_dns ''
}
mend() { expose_redis; }
