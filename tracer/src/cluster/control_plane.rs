//! What the API server itself calls, and a way to have it call.

use std::time::Duration;

use http::{Request, header};
use http_body_util::{BodyExt as _, Limited};
use itertools::Itertools as _;
use k8s_openapi::{
    ByteString,
    api::admissionregistration::v1::{
        MutatingWebhookConfiguration, ValidatingWebhookConfiguration, WebhookClientConfig,
    },
    kube_aggregator::pkg::apis::apiregistration::v1::APIService,
};
use kube::{ResourceExt as _, api::ListParams, client::Body};
use nettrace_core::{
    model::{ApiCaller, ControlPlane, DialEnd, Service},
    names::Name,
};
use serde_json::Value;

use super::{Api, Unavailable};

const USUAL_PORT: u16 = 443;
const MAX_STATUS_BYTES: usize = 64 << 10;

fn caller(kind: &str, object: String, port: Option<i32>, bundle: Option<&ByteString>) -> ApiCaller {
    ApiCaller {
        kind: kind.to_owned(),
        object,
        webhook: None,
        port: port.and_then(|port| port.try_into().ok()).unwrap_or(USUAL_PORT),
        authorities: bundle.filter(|bundle| !bundle.0.is_empty()).map(|bundle| certificates_in(&bundle.0)),
        skips_verification: false,
    }
}

/// Without any key that was pasted in with them.
fn certificates_in(bundle: &[u8]) -> String {
    let blocks = pem::parse_many(bundle).unwrap_or_default();
    blocks.iter().filter(|block| block.tag() == "CERTIFICATE").map(pem::encode).collect()
}

impl Api {
    /// With the API servers' own addresses.
    pub async fn control_plane(&self, callers: Vec<ApiCaller>) -> ControlPlane {
        let own = self
            .service_if_any(&Name { namespace: Some("default".to_owned()), name: "kubernetes".to_owned() })
            .await;
        let addresses = own.iter().flatten().flat_map(Service::endpoints).map(|each| each.address.ip());
        ControlPlane { callers, addresses: addresses.unique().collect() }
    }

    /// Each with the Service that it names, and with why some could not be read.
    pub async fn api_callers(&self) -> (Vec<(Name, ApiCaller)>, Vec<Unavailable>) {
        let all = ListParams::default;
        let (validating, mutating, extensions) = tokio::join!(
            self.list::<ValidatingWebhookConfiguration>(all()),
            self.list::<MutatingWebhookConfiguration>(all()),
            self.list::<APIService>(all())
        );
        let hook = |kind: &str, object: String, name: &String, config: &WebhookClientConfig| {
            let service = config.service.as_ref()?;
            let caller = ApiCaller {
                webhook: Some(name.clone()),
                ..caller(kind, object, service.port, config.ca_bundle.as_ref())
            };
            Some((Name { namespace: Some(service.namespace.clone()), name: service.name.clone() }, caller))
        };
        let mut callers = Vec::new();
        for object in validating.iter().flatten() {
            let hooks = object.webhooks.iter().flatten();
            callers.extend(hooks.filter_map(|each| {
                hook("ValidatingWebhookConfiguration", object.name_any(), &each.name, &each.client_config)
            }));
        }
        for object in mutating.iter().flatten() {
            let hooks = object.webhooks.iter().flatten();
            callers.extend(hooks.filter_map(|each| {
                hook("MutatingWebhookConfiguration", object.name_any(), &each.name, &each.client_config)
            }));
        }
        callers.extend(extensions.iter().flatten().filter_map(|object| {
            let spec = object.spec.as_ref()?;
            let service = spec.service.as_ref()?;
            let name = Name { namespace: service.namespace.clone(), name: service.name.clone()? };
            let caller = caller("APIService", object.name_any(), service.port, spec.ca_bundle.as_ref());
            Some((
                name,
                ApiCaller { skips_verification: spec.insecure_skip_tls_verify == Some(true), ..caller },
            ))
        }));
        (callers, [validating.err(), mutating.err(), extensions.err()].into_iter().flatten().collect())
    }

    /// Has the API server open a connection to a pod, a Service or a node, and ask for its root.
    /// `target` is `[SCHEME:]NAME[:PORT]`.
    pub async fn dial(
        &self,
        resource: &str,
        namespace: Option<&str>,
        target: &str,
        wait: Duration,
    ) -> DialEnd {
        // A refusal could otherwise be the server's own answer.
        match self.may("get", (resource, "proxy"), namespace.unwrap_or_default()).await {
            Some(true) => {}
            Some(false) => {
                return DialEnd::NotMade(format!("context {} may not get {resource}/proxy", self.context));
            }
            None => {
                return DialEnd::NotMade("the API server does not say whether it may be asked to".to_owned());
            }
        }
        let within = namespace.map_or(String::new(), |namespace| format!("/namespaces/{namespace}"));
        // For an upgrade it always opens a new connection, where it would otherwise take an idle one.
        let request = Request::get(format!("/api/v1{within}/{resource}/{target}/proxy/"))
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "nettrace")
            .body(Body::empty());
        let answer = async {
            let response = self.client().send(request?).await?;
            let is_error =
                response.status().is_server_error() || [400, 404].contains(&response.status().as_u16());
            let body = if is_error {
                Limited::new(response.into_body(), MAX_STATUS_BYTES).collect().await.ok()
            } else {
                None
            };
            anyhow::Ok(body.and_then(|body| serde_json::from_slice::<Value>(&body.to_bytes()).ok()))
        };
        match tokio::time::timeout(wait, answer).await {
            Err(_) => DialEnd::TimedOut,
            Ok(Err(error)) => {
                DialEnd::NotMade(format!("the API server cannot be reached: {}", error.root_cause()))
            }
            Ok(Ok(Some(status))) if status["kind"] == "Status" => {
                let end =
                    if status["code"].as_u64() >= Some(500) { DialEnd::Failed } else { DialEnd::Rejected };
                end(status["message"].as_str().unwrap_or_default().to_owned())
            }
            Ok(Ok(_)) => DialEnd::Answered,
        }
    }
}
