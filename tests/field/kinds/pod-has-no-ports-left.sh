# shellcheck shell=bash
# truth: The client pod's range of source ports is all reserved.
# ask: svc jira --from pod/wittlesouth/app-0
# answer: located kernel-drop on nuc1
# says: ip_local_port_range

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    on pod-app-0 sysctl -q net.ipv4.ip_local_port_range='40000 40001' net.ipv4.ip_local_reserved_ports=40000-40001
}
mend() { on pod-app-0 sysctl -q net.ipv4.ip_local_reserved_ports= net.ipv4.ip_local_port_range='32768 60999'; }
