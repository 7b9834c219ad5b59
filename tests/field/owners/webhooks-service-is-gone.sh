# shellcheck shell=bash
# truth: The Service was deleted, and a webhook still names it.
# ask: svc jira
# answer: no-such-service
# says: Service wittlesouth/jira does not exist
# says: ValidatingWebhookConfiguration guard

setup() {
    kubectl create -f - <<EOF
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: guard}
webhooks:
  - name: guard.example.com
    clientConfig: {service: {namespace: wittlesouth, name: jira, port: 8082}}
    admissionReviewVersions: [v1]
    sideEffects: None
EOF
}

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() {
    kubectl -n wittlesouth get svc jira -o json | jq '{apiVersion, kind, metadata: {name: "jira"}, spec}' >"$DIR/own-service.json"
    kubectl -n wittlesouth delete svc jira
}
mend() {
    kubectl delete validatingwebhookconfiguration guard
    kubectl -n wittlesouth create -f "$DIR/own-service.json"
}
