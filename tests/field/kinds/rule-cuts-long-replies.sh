# shellcheck shell=bash
# truth: A rule on nuc3 drops a server's replies once they pass 300 bytes.
# ask: svc jira
# answer: inconclusive
# says: stops packets by what they carry
# says: --connbytes 300

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on nuc3 iptables -I FORWARD -p tcp --sport 8082 -m connbytes --connbytes 300: --connbytes-dir reply --connbytes-mode bytes -j DROP
}
mend() { on nuc3 iptables -D FORWARD 1; }
