# kube-proxy signs in with its node's certificate.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: nodes-run-kube-proxy}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "system:node-proxier"}
subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: "system:nodes"}]
---
apiVersion: v1
kind: Namespace
metadata: {name: wittlesouth}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: jira, namespace: wittlesouth}
spec:
  selector: {matchLabels: {app: jira}}
  template:
    metadata: {labels: {app: jira}}
    spec:
      nodeSelector: {kubernetes.io/hostname: LAST_NODE}
      terminationGracePeriodSeconds: 1
      containers:
        - name: web
          image: localhost/busybox:lab
          command: [sh, -c, "mkdir /www && echo hello from jira >/www/index.html && exec httpd -f -p 8082 -h /www"]
          ports: [{containerPort: 8082, hostPort: 8082}]
---
apiVersion: v1
kind: Service
metadata: {name: jira, namespace: wittlesouth}
spec:
  type: NodePort
  selector: {app: jira}
  ports: [{port: 8082, nodePort: 32760}]
---
# An ordinary client on each node.
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: shell, namespace: wittlesouth}
spec:
  selector: {matchLabels: {app: shell}}
  template:
    metadata: {labels: {app: shell}}
    spec:
      tolerations: [{operator: Exists}]
      terminationGracePeriodSeconds: 1
      containers: [{name: shell, image: "localhost/busybox:lab"}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: kube-dns, namespace: kube-system}
spec:
  selector: {matchLabels: {k8s-app: kube-dns}}
  template:
    metadata: {labels: {k8s-app: kube-dns}}
    spec:
      dnsPolicy: Default
      containers:
        - name: dnsmasq
          image: localhost/dnsmasq:lab
          command: [dnsmasq, --no-daemon, --conf-file=/dev/null, --no-resolv, --no-hosts, --local=/cluster.local/]
          args: ["--host-record=kubernetes.default.svc.cluster.local,100.64.0.1"]
---
apiVersion: v1
kind: Service
metadata: {name: kube-dns, namespace: kube-system}
spec:
  clusterIP: DNS_ADDRESS
  selector: {k8s-app: kube-dns}
  ports: [{name: dns, port: 53, protocol: UDP}, {name: dns-tcp, port: 53, protocol: TCP}]
