#!/usr/bin/env bash
# Starts the control plane and the workloads. kubeadm makes the certificates and admits the nodes, and
# the servers run under systemd, so that the lab pulls no images.
set -euo pipefail
. ./common.sh

address=$(node_address 1)
pki=/etc/kubernetes/pki
cat >$STATE/kubeadm.yaml <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $address}
bootstrapTokens: [{token: $JOIN_TOKEN, ttl: 0s}]
timeouts: {kubernetesAPICall: 10m}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v$KUBERNETES
encryptionAlgorithm: ECDSA-P256
networking: {serviceSubnet: $SERVICE_RANGE, podSubnet: $CLUSTER_RANGE}
apiServer: {certSANs: [$API_ADDRESS, $NEW_API_ADDRESS]}
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
clusterDNS: [$DNS_ADDRESS]
# The lab's images cannot be pulled again.
imageGCHighThresholdPercent: 100
YAML
kubeadm init phase certs all --config $STATE/kubeadm.yaml
kubeadm init phase kubeconfig all --config $STATE/kubeadm.yaml

define_service etcd etcd --data-dir=/var/lib/etcd --unsafe-no-fsync
# shellcheck disable=SC2016 # systemd fills it in.
define_service kube-apiserver kube-apiserver '--advertise-address=${API_ADDRESS}' --etcd-servers=http://127.0.0.1:2379 \
    --allow-privileged --authorization-mode=Node,RBAC --enable-bootstrap-token-auth --enable-priority-and-fairness=false \
    --client-ca-file=$pki/ca.crt --tls-cert-file=$pki/apiserver.crt --tls-private-key-file=$pki/apiserver.key \
    --kubelet-client-certificate=$pki/apiserver-kubelet-client.crt --kubelet-client-key=$pki/apiserver-kubelet-client.key \
    --kubelet-preferred-address-types=InternalIP --service-cluster-ip-range=$SERVICE_RANGE \
    --service-account-issuer=https://kubernetes.default.svc.cluster.local \
    --service-account-key-file=$pki/sa.pub --service-account-signing-key-file=$pki/sa.key
define_service kube-controller-manager kube-controller-manager --kubeconfig=/etc/kubernetes/super-admin.conf \
    --leader-elect=false --secure-port=0 '--controllers=*,bootstrapsigner' --allocate-node-cidrs --cluster-cidr=$CLUSTER_RANGE \
    --root-ca-file=$pki/ca.crt --cluster-signing-cert-file=$pki/ca.crt --cluster-signing-key-file=$pki/ca.key \
    --service-account-private-key-file=$pki/sa.key
define_service kube-scheduler kube-scheduler --kubeconfig=/etc/kubernetes/scheduler.conf --leader-elect=false --secure-port=0
systemctl start etcd kube-apiserver
wait_until "the API server is ready" api_is_ready
systemctl start kube-controller-manager kube-scheduler

kubeadm init --config $STATE/kubeadm.yaml \
    --skip-phases=preflight,certs,kubeconfig,etcd,control-plane,wait-control-plane,addon,show-join-command
sed "s/LAST_NODE/nuc$NODES/; s/DNS_ADDRESS/$DNS_ADDRESS/" workloads.yaml | kubectl apply --validate=false --filename -
install -D --owner vagrant --mode 600 "$KUBECONFIG" ~vagrant/.kube/config
