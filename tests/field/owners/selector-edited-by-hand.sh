# shellcheck shell=bash
# truth: Someone has patched the selector of a Service that is otherwise applied from a file.
# ask: svc jira
# answer: no-endpoints
# says: spec.selector of Service wittlesouth/jira was set by kubectl-patch
# says: selector.app went from jira to jria

setup() { kubectl -n wittlesouth get svc jira -o json | kubectl -n wittlesouth apply -f -; }

client() { on pod-app-0 "${FETCH[@]}" http://100.64.148.66:8082/; }
fault() { kubectl -n wittlesouth patch svc jira -p '{"spec": {"selector": {"app": "jria"}}}'; }
mend() { kubectl -n wittlesouth patch svc jira -p '{"spec": {"selector": {"app": "jira"}}}'; }
