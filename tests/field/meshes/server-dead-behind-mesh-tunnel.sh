# shellcheck shell=bash source-path=SCRIPTDIR
# truth: The server is dead. A NetworkPolicy admits only the mesh's tunnel, as it should, and is not at fault.
# needs: LAB_ZTUNNEL
# ask: request http://jira:8082 --from pod/app-0
# answer: not-listening on nuc3
# never says: kubectl patch

# shellcheck source=../ambient.sh
. "$FIELD/ambient.sh"

setup() {
    ambient
    admit_port 15008
}
client() { through_the_mesh jira; }
fault() { kill -KILL "${PID_jira_0:?}"; }
mend() { start jira pod-jira-0 "$LAB" serve jira-0 --tcp 0.0.0.0:8082; }
