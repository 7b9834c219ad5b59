# shellcheck shell=bash
# truth: A rule on nuc3 keeps everyone from the database, and the exception for its one client is missing. The fix must admit that client alone.
# ask: pod db-0:5432 -n prod --from pod/wittlesouth/app-0
# answer: firewall on nuc3
# says: guard the database
# says: its author's to change
# says: opens TCP port 5432 of 10.5.124.30 to pod/wittlesouth/app-0

client() { on pod-app-0 "${FETCH[@]}" http://10.5.124.30:5432/; }
fault() { on nuc3 iptables -I FORWARD -d 10.5.124.30 -p tcp --dport 5432 -m comment --comment 'guard the database' -j DROP; }
mend() { on nuc3 iptables -D FORWARD 1; }
