# shellcheck shell=bash
# truth: The gateway silently forgets the connections to shop.example while they are idle.
# ask: watch pod app-0 --duration 7s
# answer: located connection-stalled
# says: shop.example:7000
# says: after 2 s idle
# pod: redis-0 nuc3 redis

setup() { dependencies; }
client() { checkout; }
fault() { forget_idle_flows; }
mend() { keep_idle_flows; }
