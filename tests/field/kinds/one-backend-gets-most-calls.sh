# shellcheck shell=bash
# truth: A rule on nuc1 sends nine calls in ten to one of two pods.
# ask: svc jira --count 200 --from node/nuc1 --nodes nuc1
# answer: located uneven-shares on nuc1
# says: jira-0
# world: two-backends

setup() { kubectl -n wittlesouth patch service jira -p '{"spec": {"type": "ClusterIP"}}'; }

client() {
    local calls
    calls=$(for _ in {1..100}; do on nuc1 curl --silent --max-time 2 http://100.64.148.66:8082/; done | grep -c 'hello from jira-0')
    ((calls < 75))
}

fault() {
    on nuc1 nft 'table ip skew { chain out { type nat hook output priority -110;
        ip daddr 100.64.148.66 tcp dport 8082 numgen random mod 10 < 8 dnat to 10.5.124.202:8082; }; }'
}
mend() { on nuc1 nft delete table ip skew; }
