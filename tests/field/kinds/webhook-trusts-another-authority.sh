# shellcheck shell=bash
# truth: A webhook's caBundle does not sign its certificate, so the API server refuses it.
# ask: svc hook
# answer: tls
# says: caBundle
# pod: hook-0 nuc3 hook

# authority NAME
authority() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj "/CN=$1" \
        -keyout "$DIR/own-$1.key" -out "$DIR/own-$1.crt"
}

# trust NAME
trust() {
    kubectl apply -f - <<EOF
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: lab-policy}
webhooks:
  - name: validate.lab.example
    admissionReviewVersions: [v1]
    sideEffects: None
    timeoutSeconds: 1
    clientConfig: {caBundle: $(base64 -w0 "$DIR/own-$1.crt"), service: {namespace: wittlesouth, name: hook}}
    objectSelector: {matchLabels: {validated: "yes"}}
    rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}]
EOF
}

setup() {
    authority signer
    authority other
    openssl req -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=hook \
        -addext subjectAltName=DNS:hook.wittlesouth.svc -keyout "$DIR/own-hook.key" |
        openssl x509 -req -copy_extensions copy -CA "$DIR/own-signer.crt" -CAkey "$DIR/own-signer.key" -out "$DIR/own-hook.crt"
    start hook pod-hook-0 "$LAB" serve hook-0 --tls 0.0.0.0:9443 --certificate "$DIR/own-hook"
    on master ip route replace 10.5.124.0/24 via 10.10.0.13
    kubectl -n wittlesouth create service clusterip hook --tcp 443:9443
    trust signer
}

client() {
    kubectl create --dry-run=server -f - 2>&1 \
        <<<'{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "probe", "labels": {"validated": "yes"}}}' |
        grep 'hello from'
}

fault() { trust other; }
mend() { trust signer; }
