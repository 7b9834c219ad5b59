# shellcheck shell=bash
# truth: kube-proxy serves no NodePort on loopback in nftables mode.
# ask: addr 127.0.0.1:32760 --from node/nuc1
# world: nftables
# answer: not-listening on nuc1
# says: not served on loopback
# says: nettrace addr 10.10.0.11:32760
# afterwards: not-listening on nuc1

setup() { mend; }
client() { on nuc1 "${FETCH[@]}" "http://$(cat "$DIR/address"):32760"; }
fault() { echo 127.0.0.1 >"$DIR/address"; }
mend() { echo 10.10.0.11 >"$DIR/address"; }
