# shellcheck shell=bash source-path=SCRIPTDIR
# truth: An AuthorizationPolicy admits only the service account `shell`, and the client's is `app`.
# needs: LAB_ZTUNNEL
# ask: request http://jira:8082 --from pod/app-0
# answer: sidecar on nuc3
# says: policy rejection
# says: kube-system/ztunnel-nuc3

# shellcheck source=../ambient.sh
. "$FIELD/ambient.sh"

setup() { ambient; }
client() { through_the_mesh jira; }
fault() {
    start_ztunnel nuc3 '.policies = [{name: "only-shell", namespace: "wittlesouth", scope: "Namespace", action: "Allow", dryRun: false,
        rules: [[[{serviceAccounts: [{namespace: "wittlesouth", serviceAccount: "shell"}]}]]]}]'
}
mend() { start_ztunnel nuc3; }
