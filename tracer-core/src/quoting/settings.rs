//! Picks the few lines of a component's configuration that bear on a failure.

use itertools::Itertools as _;

use super::Mask;
use crate::model::{Setting, SettingSource};

const MAX_SETTINGS: usize = 3;

/// The lines of a configuration, each with where it stands.
pub type Configuration = Vec<(SettingSource, String)>;

/// Those whose names hold one of `keys`. The ones that a sibling lacks come first, and then the earlier key's.
pub fn pick_settings(
    own: &Configuration,
    sibling: Option<&Configuration>,
    keys: &[&str],
    mask: &Mask,
) -> Vec<Setting> {
    let ranked = own.iter().filter_map(|(source, line)| {
        let rank = keys.iter().position(|key| name_of(line).contains(key))?;
        let is_unusual = sibling.is_some_and(|theirs| theirs.iter().all(|(_, other)| other != line));
        Some((rank, Setting { source: source.clone(), line: mask.apply(line), is_unusual }))
    });
    let best =
        ranked.sorted_by_key(|(rank, setting)| (!setting.is_unusual, *rank)).map(|(_, setting)| setting);
    best.unique_by(|setting| setting.line.clone()).take(MAX_SETTINGS).collect()
}

/// The letters of its first word, in lower case, so that `--cluster-cidr` is `clusterCIDR`. A comment has none.
pub fn name_of(line: &str) -> String {
    let word = line.trim_start_matches([' ', '{', '-']).split([' ', ':', '=']).next().unwrap_or_default();
    word.chars()
        .take_while(|&c| c != '#')
        .filter(char::is_ascii_alphabetic)
        .map(|c| c.to_ascii_lowercase())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arguments(lines: &[&str]) -> Configuration {
        lines.iter().map(|&line| (SettingSource::Arguments, line.to_owned())).collect()
    }

    #[test]
    fn a_setting_is_found_by_its_name_in_any_spelling_and_the_odd_one_comes_first() {
        let shared = ["clusterCIDR: 10.0.0.0/8", "# mode: old", "--token=mode"];
        let own = arguments(&[&shared[..], &["--proxy-mode=ipvs"]].concat());
        let picked =
            pick_settings(&own, Some(&arguments(&shared)), &["clustercidr", "mode"], &Mask::default());
        let picked = picked.iter().map(|each| (each.line.as_str(), each.is_unusual)).collect_vec();
        assert_eq!(picked, [("--proxy-mode=ipvs", true), ("clusterCIDR: 10.0.0.0/8", false)]);
    }
}
