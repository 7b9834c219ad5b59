# shellcheck shell=bash
# report: https://github.com/openshift/origin/issues/3800
# truth: The site's resolver runs on the cluster's own machine and admits only the LAN, and queries from the pod network reach it with a pod's address, so it refuses them while the node's own lookups work; admitting the pod range mended it.
# ask: dns shop.example --from pod/app-0
# answer: dns-server on nuc2
# says: acl { allow net 10.10.0.0/24; block }
# says: admit the pod range

# CoreDNS with an access list stands in for BIND.
admit() {
    [[ ! -e $DIR/own-site.pid ]] || stop site
    printf '.:53 {\n bind 10.10.0.12\n acl {\n  allow net %s\n  block\n }\n forward . 198.51.100.53\n}\n' "$1" >"$DIR/own-site.conf"
    sleep 0.2
    start site nuc2 coredns -conf "$DIR/own-site.conf"
    for _ in {1..50}; do
        on nuc2 dig @10.10.0.12 +tries=1 +time=1 shop.example >/dev/null && break
        sleep 0.2
    done
}

# One replica, on the resolver's machine.
setup() {
    kubectl -n kube-system delete pod coredns-1
    echo 'nameserver 10.10.0.12' | tee "$DIR/node/resolv.conf" "$DIR/pod-coredns-0/resolv.conf"
    mend
    restart_dns '' coredns-0
}

client() { in_pod app-0 "${FETCH[@]}" http://shop.example/; }

fault() {
    admit 10.10.0.0/24
    restart_dns '' coredns-0
}

mend() { admit '10.10.0.0/24 10.5.0.0/16'; }
