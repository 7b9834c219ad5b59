//! The value of `--via`.

use std::{fmt, net::IpAddr, str::FromStr};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;

use crate::{
    secret::{MASK, Secret},
    words::quote,
};

/// Programs and subcommands that reach a node or gain root there.
const KNOWN_WORDS: &str = "ssh sshpass autossh sudo doas su env exec sh bash timeout nice vagrant docker podman \
                           nerdctl compose kubectl oc debug nsenter unshare setpriv chroot ip netns gcloud \
                           compute az aws tsh lxc incus multipass minikube limactl shell root";
/// Options whose value is a name or a file.
const NAME_OPTIONS: &str = "-i -F -J -l -u -n -H -c -f --context --kubeconfig --namespace --user --zone \
                            --project --region --profile --image --net --mount --target --host";

/// A command prefix. It is split into words before anything is filled in, and no shell runs here.
#[derive(Clone, Debug)]
pub struct Via {
    words: Vec<Secret>,
    /// The whole prefix, with its secrets masked.
    shown: String,
    uses_addresses: bool,
}

/// The prefix for one node.
pub struct Prefix {
    pub words: Vec<Secret>,
    /// With its secrets masked.
    pub shown: String,
}

impl FromStr for Via {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut words = shlex::split(text).context("a quote is not closed")?;
        ensure!(
            text.contains("{node}") || text.contains("{ip}"),
            "it must hold {{node}} or {{ip}}, as in 'ssh {{node}} sudo'"
        );
        // Vagrant takes a command only after `--`, and without one opens a login shell.
        if words.starts_with(&["vagrant", "ssh"].map(str::to_owned)) && !words.iter().any(|word| word == "--")
        {
            let is_option = |word: &String| word.starts_with('-');
            ensure!(!words.iter().any(is_option), "write it as 'vagrant ssh {{node}} -- sudo'");
            words.insert(words.len().min(3), "--".to_owned());
        }
        let masked = without_secrets(&words);
        let quoted =
            |word: &String| if word.contains(char::is_whitespace) { quote(word) } else { word.clone() };
        // As it was typed, unless that has a comment or anything else to hide.
        let is_whole = masked == words && !text.contains('#');
        Ok(Self {
            shown: if is_whole { text.to_owned() } else { masked.iter().map(quoted).join(" ") },
            words: words.into_iter().map(Secret::from).collect(),
            uses_addresses: text.contains("{ip}"),
        })
    }
}

impl fmt::Display for Via {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.shown)
    }
}

/// Any program may take a password in any way, so each word is masked unless it is known to be none.
fn without_secrets(words: &[impl AsRef<str>]) -> Vec<String> {
    let (mut program, mut before) = ("", "");
    let mut shown = Vec::new();
    for word in words.iter().map(AsRef::as_ref) {
        let is_password = (program == "sshpass" && before == "-p")
            || (is_named_like_a_secret(before) && !word.starts_with("--"));
        shown.push(match word {
            _ if is_password => MASK.to_owned(),
            _ if program == "ssh" && before == "-p" && word.parse::<u16>().is_ok() => word.to_owned(),
            _ if program == "ssh" && before == "-o" => ssh_option(word),
            _ if program == "sshpass" && word.starts_with("-p") && word != "-p" => format!("-p{MASK}"),
            _ => shown_word(before, word),
        });
        let name = word.rsplit('/').next().unwrap_or(word);
        if !is_password && is_among(KNOWN_WORDS, name) {
            program = name;
        }
        before = word;
    }
    shown
}

fn shown_word(before: &str, word: &str) -> String {
    let is_name = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_./~@{}$".contains(c));
    let is_variable =
        |name: &str| name.chars().all(|c| c.is_ascii_uppercase() || c == '_') && !before.starts_with('-');
    if let Some((name, value)) = word.split_once('=')
        && (is_variable(name) || (name.starts_with("--") && is_name(name)))
    {
        let is_shown = is_among(NAME_OPTIONS, name) || name.ends_with("PATH") || has_node(value);
        let value =
            if is_shown && !is_named_like_a_secret(name) { shown_word("-i", value) } else { MASK.to_owned() };
        return format!("{name}={value}");
    }
    if word.contains(char::is_whitespace) {
        let inner = word.split_whitespace().collect_vec();
        return without_secrets(&[&["sh"], &inner[..]].concat())[1..].join(" ");
    }
    if let Some((login, host)) =
        word.rsplit_once('@').filter(|(_, host)| has_node(host) || word.contains("://"))
    {
        let (scheme, user) = login.split_at(login.find("://").map_or(0, |at| at + 3));
        let is_user = is_name(user) && matches!(scheme, "" | "ssh://");
        let scheme =
            if scheme.trim_end_matches("://").chars().all(char::is_alphabetic) { scheme } else { "" };
        return format!("{scheme}{}@{}", if is_user { user } else { MASK }, shown_word("-H", host));
    }
    let is_option = word.starts_with("--") || (word.starts_with('-') && word.len() <= 3);
    let is_path = ["/", "./", "~/"].iter().any(|start| word.starts_with(start));
    let is_known = before.is_empty() || is_option || is_path || is_among(KNOWN_WORDS, word);
    let is_place = has_node(word) || is_among(NAME_OPTIONS, before);
    let host = word.split_once("://").map_or(word, |(_, rest)| rest);
    let host =
        host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(host, _)| host);
    let is_operator = word.len() <= 4 && !word.contains(char::is_alphanumeric);
    if is_operator || (is_known && is_name(word)) || (is_place && is_name(host)) { word } else { MASK }
        .to_owned()
}

/// The value of ssh's `-o`, which is a keyword and then a setting or a command.
fn ssh_option(option: &str) -> String {
    match option.find(['=', ' ']).map(|at| option.split_at(at + 1)) {
        Some((keyword, value)) => format!("{keyword}{}", shown_word("-i", value)),
        None => MASK.to_owned(),
    }
}

fn has_node(word: &str) -> bool {
    word.contains("{node}") || word.contains("{ip}")
}

fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|known| known == word)
}

/// Whether it is an option or a variable that takes one, such as `--token`.
fn is_named_like_a_secret(name: &str) -> bool {
    let is_setting = name.starts_with("--") || !name.contains(char::is_lowercase);
    let lower = name.to_lowercase();
    is_setting
        && !name.contains('=')
        && ["pass", "token", "secret", "key"].iter().any(|part| lower.contains(part))
}

impl Via {
    pub const fn uses_addresses(&self) -> bool {
        self.uses_addresses
    }

    pub fn to(&self, node: &str, address: Option<IpAddr>) -> Result<Prefix> {
        // ssh hands its arguments to a shell at the far end.
        let is_plain = node.chars().all(|c| c.is_ascii_alphanumeric() || "-._:@".contains(c))
            && node.starts_with(|c| c != '-');
        ensure!(is_plain, "{node:?} is not a name that can be put in a command");
        let address = address.map_or(node.to_owned(), |address| address.to_string());
        let filled = |text: &str| text.replace("{node}", node).replace("{ip}", &address);
        Ok(Prefix {
            words: self.words.iter().map(|word| filled(word.expose()).into()).collect(),
            shown: filled(&self.shown),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_fills_one_word_and_cannot_add_another() {
        let via: Via = "vagrant ssh {node} -- -o 'HostName {ip}' sudo".parse().unwrap();
        assert_eq!(
            via.to("n1", "10.0.0.1".parse().ok()).unwrap().words,
            ["vagrant", "ssh", "n1", "--", "-o", "HostName 10.0.0.1", "sudo"].map(Secret::from)
        );
        for name in ["n1;reboot", "-oProxyCommand=x", "a b", "$(id)"] {
            assert!(via.to(name, None).is_err(), "{name}");
        }
    }

    #[test]
    fn only_what_is_known_to_be_no_secret_is_shown() {
        let shown = |text: &str| text.parse::<Via>().unwrap().to_string();
        for text in [
            "sshpass -p hunter2 ssh {node}",
            "sshpass -phunter2 ssh {node}",
            "env SSHPASS=hunter2 sshpass -e ssh {node}",
            "kubectl --token hunter2 exec {node}",
            "kubectl --token=hunter2 exec {node}",
            "docker -H ssh://me:hunter2@{ip} exec",
            "sh -c 'sshpass -p hunter2 ssh {node}'",
            "sshpass -p 'a hunter2' ssh {node}",
            "sshpass -v -p /hunter2 ssh {node}",
            "plink -pw hunter2 {node}",
            "jump hunter2 {node}",
            "jump -khunter2 --auth=hunter2 -u me:hunter2 {node}",
            "jump https://hunter2@{node}/ https://{node}/?t=hunter2",
            "ssh {node} 'echo hunter2 | sudo -S'",
            "ssh -o 'ProxyCommand=connect -w hunter2' -o SetEnv=A=hunter2 {node}",
        ] {
            assert!(!shown(text).contains("hunter2") && shown(text).contains("SECRET"), "{}", shown(text));
        }
        for text in [
            "ssh -p 2222 -i key -o 'HostName {ip}' -o User=core me@{node} sudo",
            "docker -H ssh://me@{ip} exec",
            "gcloud compute ssh {node} --zone=eu-1 -- sudo",
            "nsenter --net=/run/netns/lab-{node} sh /tmp/as-node",
        ] {
            assert_eq!(shown(text), text);
        }
    }

    #[test]
    fn vagrant_gets_the_dashes_that_it_needs() {
        let via: Via = "vagrant ssh {node} sudo".parse().unwrap();
        assert_eq!(
            via.to("n1", None).unwrap().words,
            ["vagrant", "ssh", "n1", "--", "sudo"].map(Secret::from)
        );
        assert!("vagrant ssh {node} -c sudo".parse::<Via>().unwrap_err().to_string().contains("-- sudo"));
    }
}
