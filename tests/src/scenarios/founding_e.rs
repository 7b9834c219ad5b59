//! Nothing is wrong with cluster DNS, and the API server's proxy URL still says that it has no endpoints.

use super::*;

/// Checks what plain clients make of `kube-dns`, in a world with DNS.
pub fn prove(lab: &Lab) -> Result<()> {
    let name = lab.in_cluster("kubernetes.default");
    for (node, transport) in itertools::iproduct!(NODES, ["+notcp", "+tcp"]) {
        let answer = crate::client::dig(&lab.node(node), lab.dns_server(), &name, transport)?;
        ensure!(answer == "100.64.0.1", "DNS answers {answer}");
    }
    let proxied = lab.master.request("GET", "/api/v1/namespaces/kube-system/services/kube-dns/proxy/", None);
    let complaint = proxied.err().map(|error| error.to_string()).unwrap_or_default();
    crate::answer::contains(&complaint, &["503", "no endpoints available"])
}
