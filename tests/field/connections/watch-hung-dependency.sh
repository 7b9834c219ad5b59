# shellcheck shell=bash
# truth: redis reads each request and answers none.
# ask: watch pod app-0 --duration 7s
# answer: silent-backend
# says: redis:6379 accepts connections and answers nothing
# pod: redis-0 nuc3 redis

setup() { dependencies; }
client() { checkout; }
fault() {
    stop redis
    serve redis pod-redis-0 6379 hang
}
mend() {
    stop redis
    serve redis pod-redis-0 6379
}
