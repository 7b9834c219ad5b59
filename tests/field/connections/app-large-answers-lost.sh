# shellcheck shell=bash
# truth: The gateway drops large packets from shop.example, so only the end of each answer arrives.
# ask: app pod/app-0 --duration 5s
# answer: located connection-stalled
# says: shop.example:80
# says: a part of the answer never arrives
# says: drops large packets

client() { in_pod app-0 "${WORKLOAD[@]}" call shop.example:80; }
fault() { on lan nft 'table ip small { chain forward { type filter hook forward priority 1; tcp sport 80 meta length > 1300 drop; }; }'; }
mend() { on lan nft delete table ip small; }
