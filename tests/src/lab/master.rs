//! The control plane: etcd, the API server and the endpoint controllers, on a host of their own.

use std::{
    fs,
    net::Ipv4Addr,
    os::unix::fs::DirBuilderExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use ureq::{
    Agent,
    http::{Request, StatusCode},
    tls::TlsConfig,
};

use super::{relay, reset::Baseline};
use crate::{
    system::{Daemon, Netns, eventually},
    world::{SERVICE_RANGE, SERVICE_RANGE_V6},
};

pub const API_PORT: u16 = 6443;

/// In an emulated guest: the directory of a control plane that runs on the host, at full speed.
const LENT: &str = "LAB_LENT_MASTER";
/// How QEMU shows a guest the loopback of the namespace that it runs in.
const GUESTS_HOST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);

#[derive(Serialize, Deserialize)]
pub struct Master {
    /// Begins the name of every namespace of the lab.
    pub prefix: String,
    pub directory: PathBuf,
    pub netns: Netns,
    token: String,
    daemons: Vec<Daemon>,
    pub(super) baseline: Baseline,
    /// Keeps its connection open.
    #[serde(skip, default = "new_client")]
    client: Agent,
}

fn new_client() -> Agent {
    // Only the first call has anything to install.
    #[expect(deprecated, reason = "kube uses ring, and a second provider would make its choice ambiguous")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let tls = TlsConfig::builder().disable_verification(true).build();
    Agent::config_builder().proxy(None).http_status_as_error(false).tls_config(tls).build().new_agent()
}

impl Master {
    pub fn directory_of(prefix: &str) -> PathBuf {
        Path::new("/run").join(prefix)
    }

    pub fn start(prefix: &str) -> Result<Self> {
        let directory = Self::directory_of(prefix);
        fs::DirBuilder::new()
            .mode(0o755)
            .create(&directory)
            .with_context(|| format!("cannot create {}", directory.display()))?;
        let netns = Netns::create(format!("{prefix}-master"))?;
        let mut master = Self {
            prefix: prefix.to_owned(),
            directory,
            netns,
            token: format!("{:032x}", fastrand::u128(..)),
            daemons: Vec::new(),
            baseline: Baseline::default(),
            client: new_client(),
        };
        let started = match std::env::var_os(LENT) {
            Some(lent) => master.borrow(Path::new(&lent)),
            None => master.boot(),
        };
        match started.and_then(|()| master.take_baseline()) {
            Ok(baseline) => Ok(Self { baseline, ..master }),
            Err(error) => {
                let log = fs::read_to_string(master.directory.join("kube-apiserver.log")).unwrap_or_default();
                master.stop();
                Err(error.context(format!(
                    "the API server's last words: {}",
                    log.lines().last().unwrap_or_default()
                )))
            }
        }
    }

    fn borrow(&mut self, lent: &Path) -> Result<()> {
        fs::copy(lent.join("api.crt"), self.directory.join("api.crt"))?;
        let tokens = fs::read_to_string(lent.join("tokens.csv"))?;
        tokens.split(',').next().unwrap_or_default().clone_into(&mut self.token);
        self.netns.sh("ip link set lo up")?;
        relay::start(&self.netns, API_PORT, (GUESTS_HOST, API_PORT).into())
    }

    fn boot(&mut self) -> Result<()> {
        let (directory, token) = (self.directory.display().to_string(), &self.token);
        fs::write(
            self.directory.join("tokens.csv"),
            format!(
                "{token},admin,1,system:masters\nnobody-{token},nobody,2\noperator-{token},operator,3,\
                 nettrace-operators\n"
            ),
        )?;
        self.netns.sh(&format!(
            "ip link set lo up; cd {directory}
             openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 30 -keyout \
             api.key -out api.crt -subj /CN=kubernetes -addext subjectAltName=DNS:kubernetes -addext \
             basicConstraints=critical,CA:FALSE"
        ))?;
        self.spawn("etcd", &format!("--data-dir={directory}/etcd --unsafe-no-fsync"))?;
        // The lab keeps the `kubernetes` endpoints itself, since this host's address changes with each lab.
        self.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers=http://127.0.0.1:2379 --secure-port={API_PORT} --advertise-address=192.0.2.1 \
                 --endpoint-reconciler-type=none --tls-cert-file={directory}/api.crt --tls-private-key-file={directory}/api.key \
                 --token-auth-file={directory}/tokens.csv --authorization-mode=RBAC --enable-priority-and-fairness=false \
                 --service-account-issuer=https://kubernetes --service-account-key-file={directory}/api.crt \
                 --service-account-signing-key-file={directory}/api.key --service-cluster-ip-range={SERVICE_RANGE},{SERVICE_RANGE_V6} \
                 --enable-aggregator-routing --allow-privileged --disable-admission-plugins=ServiceAccount,TaintNodesByCondition"
            ),
        )?;
        eventually("the API server is ready", || {
            let (status, text) = self.exchange("GET", "/readyz", "*/*", None)?;
            ensure!(status.is_success(), "{text}");
            self.request("GET", "/api/v1/namespaces/kube-node-lease", None)?;
            self.request("GET", "/api/v1/namespaces/default/services/kubernetes", None)
        })?;
        let kubeconfig = self.write_kubeconfig("local", Ipv4Addr::LOCALHOST, "admin")?;
        self.spawn(
            "kube-controller-manager",
            &format!(
                "--kubeconfig={} --controllers=endpoints-controller,endpointslice-controller \
                 --leader-elect=false --secure-port=0",
                kubeconfig.display()
            ),
        )
    }

    fn spawn(&mut self, program: &str, arguments: &str) -> Result<()> {
        let log = self.directory.join(format!("{program}.log"));
        self.daemons
            .push(Daemon::start(self.netns.command(program).args(arguments.split_whitespace()), &log)?);
        Ok(())
    }

    /// `user` is `admin`, `nobody`, who may do nothing, or `operator`, who is in the manifest's group.
    pub fn token_of(&self, user: &str) -> String {
        if user == "admin" { self.token.clone() } else { format!("{user}-{}", self.token) }
    }

    pub fn write_kubeconfig(&self, name: &str, server: Ipv4Addr, user: &str) -> Result<PathBuf> {
        let token = self.token_of(user);
        let cluster = json!({"server": format!("https://{server}:{API_PORT}"), "tls-server-name": "kubernetes", "certificate-authority": self.directory.join("api.crt")});
        let config = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
        });
        let path = self.directory.join(format!("{name}.kubeconfig"));
        fs::write(&path, config.to_string())?;
        Ok(path)
    }

    /// Fails unless the status is a success.
    pub fn request(&self, method: &str, path: &str, body: Option<&Value>) -> Result<Value> {
        let (status, text) = self.exchange(method, path, "application/json", body)?;
        ensure!(status.is_success(), "{method} {path} gave {status}: {text}");
        Ok(serde_json::from_str(&text)?)
    }

    /// The answer's status and body. `PATCH` is a merge patch.
    pub(super) fn exchange(
        &self,
        method: &str,
        path: &str,
        accept: &str,
        body: Option<&Value>,
    ) -> Result<(StatusCode, String)> {
        let kind = if method == "PATCH" { "merge-patch+json" } else { "json" };
        let request = Request::builder()
            .method(method)
            .uri(format!("https://127.0.0.1:{API_PORT}{path}"))
            .header("Authorization", format!("Bearer {}", self.token))
            .header("Accept", accept)
            .header("Content-Type", format!("application/{kind}"))
            .body(body.map(Value::to_string).unwrap_or_default())?;
        let mut response = self.netns.run(|| Ok(self.client.run(request)?))?;
        Ok((response.status(), response.body_mut().read_to_string()?))
    }

    pub fn create(&self, path: &str, object: &Value) -> Result<Value> {
        self.request("POST", path, Some(object))
    }

    pub fn patch(&self, path: &str, patch: &Value) -> Result<Value> {
        self.request("PATCH", path, Some(patch))
    }

    pub fn delete(&self, path: &str) -> Result<Value> {
        self.request("DELETE", path, None)
    }

    pub fn stop(self) {
        self.daemons.iter().rev().for_each(Daemon::stop);
        self.netns.delete();
        let _ = fs::remove_dir_all(&self.directory);
    }
}
