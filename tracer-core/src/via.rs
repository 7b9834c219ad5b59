//! The value of `--via`.

use std::{net::IpAddr, str::FromStr};

use anyhow::{Context as _, Result, ensure};

/// A command prefix. It is split into words before anything is filled in, and no shell runs here.
#[derive(Clone, Debug)]
pub struct Via {
    pub text: String,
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

impl Via {
    pub fn to(&self, node: &str, address: Option<IpAddr>) -> Result<Vec<String>> {
        // ssh hands its arguments to a shell at the far end.
        let is_plain =
            node.chars().all(|c| c.is_ascii_alphanumeric() || "-._:@".contains(c)) && !node.starts_with('-');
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
    fn vagrant_gets_the_dashes_that_it_needs() {
        let via: Via = "vagrant ssh {node} sudo".parse().unwrap();
        assert_eq!(via.to("n1", None).unwrap(), ["vagrant", "ssh", "n1", "--", "sudo"]);
        assert!("vagrant ssh {node} -c sudo".parse::<Via>().unwrap_err().to_string().contains("-- sudo"));
    }
}
