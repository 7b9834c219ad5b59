//! The value of `--via`.

use std::{fmt, net::IpAddr, str::FromStr};

use anyhow::{Context as _, Result, ensure};
use itertools::Itertools as _;

use crate::words::quote;

/// A command prefix. It is split into words before anything is filled in, and no shell runs here.
#[derive(Clone, Debug)]
pub struct Via {
    text: String,
    words: Vec<String>,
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
        Ok(Self { text: text.to_owned(), words })
    }
}

/// Without its secrets, since this is printed and recorded.
impl fmt::Display for Via {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = without_secrets(&self.words);
        if shown == self.words {
            return out.write_str(&self.text);
        }
        let word =
            |word: &String| if word.contains(char::is_whitespace) { quote(word) } else { word.clone() };
        write!(out, "{}", shown.iter().map(word).format(" "))
    }
}

/// Masks what `sshpass -p` takes, the values of variables and of options that are named like a secret, and
/// the password in `user:password@host`.
pub fn without_secrets(words: &[impl AsRef<str>]) -> Vec<String> {
    const MASK: &str = "SECRET";
    let is_secret = |name: &str| {
        let is_variable = name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
            && !name.ends_with("PATH");
        is_variable
            || ["password", "passwd", "token", "secret", "api-key"]
                .iter()
                .any(|part| name.to_lowercase().contains(part))
    };
    let mut shown: Vec<String> = Vec::new();
    for word in words.iter().map(AsRef::as_ref) {
        let before = |back: usize| shown.iter().rev().nth(back).map_or("", String::as_str);
        let is_value = (before(0) == "-p" && before(1).ends_with("sshpass"))
            || (before(0).starts_with("--") && !before(0).contains('=') && is_secret(before(0)));
        let assignment = word.split_once('=').filter(|(name, value)| is_secret(name) && !value.contains('{'));
        let login = word.rsplit_once('@').and_then(|(login, host)| {
            Some((login.rsplit_once(':').filter(|(_, rest)| !rest.starts_with("//"))?.0, host))
        });
        shown.push(match (assignment, login) {
            _ if is_value => MASK.to_owned(),
            _ if word.contains(char::is_whitespace) => {
                without_secrets(&word.split(char::is_whitespace).collect_vec()).join(" ")
            }
            _ if before(0).ends_with("sshpass") && word.starts_with("-p") && word != "-p" => {
                format!("-p{MASK}")
            }
            (Some((name, _)), _) => format!("{name}={MASK}"),
            (_, Some((user, host))) => format!("{user}:{MASK}@{host}"),
            _ => word.to_owned(),
        });
    }
    shown
}

impl Via {
    pub fn uses_addresses(&self) -> bool {
        self.text.contains("{ip}")
    }

    pub fn to(&self, node: &str, address: Option<IpAddr>) -> Result<Vec<String>> {
        // ssh hands its arguments to a shell at the far end.
        let is_plain = node.chars().all(|c| c.is_ascii_alphanumeric() || "-._:@".contains(c))
            && node.starts_with(|c| c != '-');
        ensure!(is_plain, "{node:?} is not a name that can be put in a command");
        let address = address.map_or(node.to_owned(), |address| address.to_string());
        Ok(self.words.iter().map(|word| word.replace("{node}", node).replace("{ip}", &address)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_fills_one_word_and_cannot_add_another() {
        let via: Via = "vagrant ssh {node} -- -o 'HostName {ip}' sudo".parse().unwrap();
        assert_eq!(
            via.to("n1", "10.0.0.1".parse().ok()).unwrap(),
            ["vagrant", "ssh", "n1", "--", "-o", "HostName 10.0.0.1", "sudo"]
        );
        for name in ["n1;reboot", "-oProxyCommand=x", "a b", "$(id)"] {
            assert!(via.to(name, None).is_err(), "{name}");
        }
    }

    #[test]
    fn secrets_are_not_shown_and_all_else_is() {
        let shown = |text: &str| text.parse::<Via>().unwrap().to_string();
        for text in [
            "sshpass -p hunter2 ssh {node}",
            "sshpass -phunter2 ssh {node}",
            "env SSHPASS=hunter2 sshpass -e ssh {node}",
            "kubectl --token hunter2 exec {node}",
            "kubectl --token=hunter2 exec {node}",
            "docker -H ssh://me:hunter2@{ip} exec",
            "sh -c 'sshpass -p hunter2 ssh {node}'",
        ] {
            assert!(!shown(text).contains("hunter2") && shown(text).contains("SECRET"), "{}", shown(text));
        }
        for text in [
            "ssh -p 2222 -i key -o 'HostName {ip}' -o User=core me@{node} sudo",
            "docker -H ssh://me@{ip} exec",
        ] {
            assert_eq!(shown(text), text);
        }
    }

    #[test]
    fn vagrant_gets_the_dashes_that_it_needs() {
        let via: Via = "vagrant ssh {node} sudo".parse().unwrap();
        assert_eq!(via.to("n1", None).unwrap(), ["vagrant", "ssh", "n1", "--", "sudo"]);
        assert!("vagrant ssh {node} -c sudo".parse::<Via>().unwrap_err().to_string().contains("-- sudo"));
    }
}
