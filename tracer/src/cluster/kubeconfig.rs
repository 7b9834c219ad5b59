//! Finds the kubeconfig that the user means, though `sudo` has dropped `KUBECONFIG` and changed `HOME`.

use std::{env, path::PathBuf, time::Duration};

use anyhow::{Context as _, Result, bail};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use nettrace_core::names;
use nix::unistd::{User, geteuid};

use super::{Unavailable, in_pod, kubeconfig_file};

/// Where kubeadm, k3s and RKE2 leave the administrator's, then a worker's own, which can read nodes.
const ON_NODES: [&str; 4] = [
    "/etc/kubernetes/admin.conf",
    "/etc/rancher/k3s/k3s.yaml",
    "/etc/rancher/rke2/rke2.yaml",
    "/etc/kubernetes/kubelet.conf",
];

/// The flags that pick a cluster.
#[derive(Clone, Debug, Default)]
pub struct Access {
    pub kubeconfig: Option<PathBuf>,
    pub context: Option<String>,
    /// That of `-n`, which stands for the context's own.
    pub namespace: Option<String>,
    pub sign_in_time: Duration,
}

impl Access {
    /// The configuration and its context's name. A flag that is wrong is an error; having no
    /// configuration at all is only [`Unavailable`].
    pub async fn config(&self) -> Result<(Config, String)> {
        let Some(mut kubeconfig) = self.find()? else {
            if let Some(context) = &self.context {
                bail!("there is no kubeconfig to hold the context {context}: name one with --kubeconfig");
            }
            let config = in_pod::config().ok_or_else(|| {
                Unavailable::Silent(nettrace_core::model::Cluster::NO_KUBECONFIG.to_owned())
            })?;
            return Ok((config, "service-account".to_owned()));
        };
        let Some(context) =
            self.context.clone().or(kubeconfig.current_context.clone()).filter(|name| !name.is_empty())
        else {
            bail!(Unavailable::Silent("the kubeconfig has no current context".to_owned()));
        };
        let known = || kubeconfig.contexts.iter().map(|each| each.name.as_str());
        if !known().any(|name| name == context) {
            bail!("the kubeconfig has no context {context}{}", names::suggestion(&context, known()));
        }
        if let Some(user) = sudo_user() {
            run_plugins_as(&user, &mut kubeconfig);
        }
        let options = KubeConfigOptions { context: Some(context.clone()), ..KubeConfigOptions::default() };
        let config =
            Config::from_custom_kubeconfig(kubeconfig, &options).await.map_err(Into::into).and_then(checked);
        Ok((config.with_context(|| format!("cannot use the kubeconfig's context {context}"))?, context))
    }

    fn find(&self) -> Result<Option<Kubeconfig>> {
        let read = |path: &PathBuf| {
            kubeconfig_file::read(path)
                .with_context(|| format!("cannot read the kubeconfig {}", path.display()))
        };
        if let Some(path) = &self.kubeconfig {
            return read(path).map(Some);
        }
        // As in kubectl, a listed file that does not exist is passed over.
        let listed = env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
        if let Some(paths) = listed {
            let mut merged = Kubeconfig::default();
            for path in env::split_paths(&paths).filter(|path| path.exists()) {
                merged = merged.merge(read(&path)?)?;
            }
            return Ok(
                Some(merged).filter(|merged| !merged.contexts.is_empty() || merged.current_context.is_some())
            );
        }
        let homes = sudo_user().map(|user| user.home).into_iter().chain(env::home_dir());
        let mut candidates = homes.map(|home| home.join(".kube/config")).chain(ON_NODES.map(PathBuf::from));
        candidates.find(|path| std::fs::File::open(path).is_ok()).as_ref().map(read).transpose()
    }
}

fn checked(mut config: Config) -> Result<Config> {
    anyhow::ensure!(
        matches!(config.cluster_url.scheme_str(), Some("https" | "http")),
        "its server has no scheme: write it as https://HOST:PORT"
    );
    // kube would send the file's last newline too.
    if let Some(path) = config.auth_info.token_file.take() {
        let token = std::fs::read_to_string(&path)
            .map_err(|error| Unavailable::Silent(format!("cannot read the token in {path}: {error}")))?;
        config.auth_info.token = Some(token.trim().into());
    }
    Ok(config)
}

struct SudoUser {
    name: String,
    home: PathBuf,
}

/// The static binary cannot look up a user who is known only to LDAP, and who still must not get root.
fn sudo_user() -> Option<SudoUser> {
    let name = env::var("SUDO_USER").ok().filter(|name| name != "root" && geteuid().is_root())?;
    let home = User::from_name(&name).ok().flatten().map_or(format!("/home/{name}").into(), |user| user.dir);
    Some(SudoUser { name, home })
}

/// A credential plugin needs its user's home directory, and must not be handed root.
fn run_plugins_as(user: &SudoUser, kubeconfig: &mut Kubeconfig) {
    for credentials in kubeconfig.auth_infos.iter_mut().filter_map(|named| named.auth_info.as_mut()) {
        credentials.auth_provider.iter_mut().for_each(|provider| drop(provider.config.remove("cmd-path")));
        let Some(plugin) = &mut credentials.exec else { continue };
        // As arguments, so that they reach the plugin and not sudo.
        let variables = plugin.env.take().into_iter().flatten();
        let variables =
            variables.filter_map(|entry| Some(format!("{}={}", entry.get("name")?, entry.get("value")?)));
        let sudo = ["--set-home", "--preserve-env=KUBERNETES_EXEC_INFO", "--user", &user.name, "--", "env"]
            .map(str::to_owned);
        let command = plugin
            .command
            .replace("sudo".to_owned())
            .into_iter()
            .chain(plugin.args.take().into_iter().flatten());
        plugin.args = Some(sudo.into_iter().chain(variables).chain(command).collect());
    }
}
