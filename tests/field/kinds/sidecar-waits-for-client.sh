# shellcheck shell=bash
# truth: A sidecar waits for the client's first bytes, and the server speaks first. A handshake cannot show that.
# ask: addr 10.5.124.40:25 --from pod/app-0
# answer: inconclusive
# says: --connect
# pod: mail-0 nuc3 mail

setup() { greeter; }
client() { on pod-app-0 timeout 2 bash -c 'read -r _ </dev/tcp/10.5.124.40/25'; }
fault() { waiting_sidecar; }
mend() { on pod-mail-0 iptables -t nat -F PREROUTING; }
