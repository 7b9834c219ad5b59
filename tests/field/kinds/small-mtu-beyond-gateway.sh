# shellcheck shell=bash
# truth: The gateway's outer link has the MTU 500, and drops what is larger without a word.
# ask: request http://shop.example/ --from pod/app-0
# answer: mtu
# says: large packets

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }
fault() { on lan ip link set far mtu 500; }
mend() { on lan ip link set far mtu 1500; }
