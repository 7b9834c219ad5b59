//! Times as people type them, and as they are shown: in the user's zone.

use anyhow::{Context as _, Result, bail, ensure};
use jiff::{
    Timestamp, Zoned,
    civil::{DateTime, Time},
    tz::TimeZone,
};

use crate::model::Period;

/// Either way.
const AROUND_MS: u64 = 600_000;

/// The flags, as they were typed.
pub struct TypedWindow<'a> {
    pub since: &'a str,
    pub until: Option<&'a str>,
    pub at: Option<&'a str>,
}

impl TypedWindow<'_> {
    /// It ends now at the latest.
    pub fn read(&self, now: &Zoned) -> Result<Period> {
        let now_ms = unix_ms(now.timestamp());
        let read = |flag: &str, text: &str| moment(text, now).with_context(|| format!("--{flag}"));
        if let Some(at) = self.at {
            let at_ms = read("at", at)?;
            return Ok(Period {
                first_ms: at_ms.saturating_sub(AROUND_MS),
                last_ms: now_ms.min(at_ms + AROUND_MS),
            });
        }
        let first_ms = read("since", self.since)?;
        let last_ms = self.until.map_or(Ok(now_ms), |until| read("until", until))?;
        ensure!(
            first_ms < last_ms,
            "--since is {}, which is not before the end, {}",
            shown(first_ms, now.time_zone()),
            shown(last_ms, now.time_zone())
        );
        Ok(Period { first_ms, last_ms })
    }
}

fn unix_ms(time: Timestamp) -> u64 {
    time.as_millisecond().try_into().unwrap_or(0)
}

/// A time of day is the last one that has passed.
fn moment(text: &str, now: &Zoned) -> Result<u64> {
    let text = text.trim();
    let now_ms = unix_ms(now.timestamp());
    if let Ok(ago) = humantime::parse_duration(text.trim_end_matches("ago")) {
        return Ok(now_ms.saturating_sub(ago.as_millis().try_into().unwrap_or(u64::MAX)));
    }
    let of_day = ["%H:%M", "%H:%M:%S"].into_iter().find_map(|form| Time::strptime(form, text).ok());
    let time = match (text.parse::<Timestamp>(), text.parse::<DateTime>(), of_day) {
        (Ok(exact), ..) => exact,
        (_, Ok(local), _) => in_zone(local, now.time_zone())?,
        (.., Some(time)) => {
            let date = if time <= now.time() { now.date() } else { now.date().yesterday()? };
            in_zone(date.to_datetime(time), now.time_zone())?
        }
        _ => bail!("it must be a time such as 2h, 03:12, '2027-01-03 03:12' or 2027-01-03T03:12:00Z"),
    };
    ensure!(unix_ms(time) <= now_ms, "{} is in the future", shown(unix_ms(time), now.time_zone()));
    Ok(unix_ms(time))
}

fn in_zone(local: DateTime, zone: &TimeZone) -> Result<Timestamp> {
    let exact = zone.to_ambiguous_timestamp(local).unambiguous().ok();
    exact.with_context(|| {
        format!("the clocks changed around {local}, so add the offset that you mean, as in {local}+01:00")
    })
}

pub fn zoned(time_ms: u64, zone: &TimeZone) -> Zoned {
    Timestamp::from_millisecond(time_ms.cast_signed()).unwrap_or(Timestamp::MAX).to_zoned(zone.clone())
}

/// "2027-01-03 03:12:00".
pub fn shown(time_ms: u64, zone: &TimeZone) -> String {
    zoned(time_ms, zone).strftime("%F %T").to_string()
}

/// "Europe/Berlin (UTC+01:00)", with the offset at that time.
pub fn zone_name(time_ms: u64, zone: &TimeZone) -> String {
    let offset = zoned(time_ms, zone).strftime("UTC%:z").to_string();
    match zone.iana_name() {
        Some("UTC" | "Etc/UTC") => "UTC".to_owned(),
        Some(name) => format!("{name} ({offset})"),
        None => offset,
    }
}
