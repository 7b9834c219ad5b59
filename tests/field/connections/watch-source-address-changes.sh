# shellcheck shell=bash
# truth: The address that nuc1 translates its pods' calls to keeps changing, under open connections.
# ask: watch pod app-0 --duration 8s
# answer: source-changed on nuc1
# says: changed in mid-connection
# says: shop.example:7000
# never says: outside the cluster

setup() {
    serve shop far 7000
    on nuc1 ip address add 10.10.0.111/32 dev eth0
    on nuc1 ip address add 10.10.0.112/32 dev eth0
    on nuc1 iptables -t nat -I POSTROUTING -p tcp --dport 7000 -j SNAT --to-source 10.10.0.111
}
client() { in_pod app-0 "${WORKLOAD[@]}" call_twice shop.example:7000 2.5; }
fault() {
    # shellcheck disable=SC2016
    start failover nuc1 sh -c 'old=111 new=112
        while sleep 2; do
            ip address replace 10.10.0.$new/32 dev eth0
            iptables -t nat -R POSTROUTING 1 -p tcp --dport 7000 -j SNAT --to-source 10.10.0.$new
            ip address del 10.10.0.$old/32 dev eth0
            conntrack -D -p tcp --dport 7000
            old=$new new=$((new + 1))
        done'
}
mend() { stop failover; }
