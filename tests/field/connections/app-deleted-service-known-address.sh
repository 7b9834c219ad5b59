# shellcheck shell=bash
# truth: The Service of redis has been deleted, and the application still has its address.
# ask: app pod/app-0 --duration 7s
# answer: no-such-service
# says: 100.64.0.79
# pod: redis-0 nuc3 redis

setup() { dependencies; }
client() { checkout 100.64.0.79:6379; }
fault() { kubectl -n wittlesouth delete service redis; }
mend() { expose_redis; }
