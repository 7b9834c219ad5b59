# shellcheck shell=bash
# report: https://github.com/kubernetes/kubernetes/issues/93091
# truth: Restarting firewalld on nuc3 wiped the portmap plugin's chains, which unlike kube-proxy's nothing writes again, so the hostPort is refused; the plugin has to run again, as it does for a new pod.
# ask: pod web-0 -n wittlesouth
# answer: not-listening on nuc3
# says: a firewall's reload wipes them
# pod: web-0 nuc3 web

setup() {
    start kubelet nuc3 "$LAB" serve kubelet --tcp 0.0.0.0:10250
    start web pod-web-0 "$LAB" serve web-0 --tcp 0.0.0.0:8080
    redeclare web-0 '.spec.containers[0].ports = [{containerPort: 8080, hostPort: 8090}]'
    mend
}

client() { on client "${FETCH[@]}" http://10.10.0.13:8090/; }

# What is left once kube-proxy has restored its own rules.
fault() { on nuc3 iptables-save -t nat | grep -v CNI- | on nuc3 iptables-restore; }

mend() { portmap ADD nuc3 web-0 10.5.124.40 8090 8080; }
