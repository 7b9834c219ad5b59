use std::{
    fs,
    net::{IpAddr, SocketAddr},
    os::unix::fs::MetadataExt as _,
    path::Path,
    time::Duration,
};

use itertools::Itertools as _;
use nettrace_core::model::{
    Boot, CallFailure, Changed, Ends, FlowCount, FlowEvent, HistoryRequest, Holder, Interval, NodeChange,
    NodeHistory, Period, Protocol, Wanted,
};
use tempfile::TempDir;

use super::{Kind, Limits, Store, reader::read_at};

const EPOCH_MS: u64 = 1_800_000_000_000;
const HOUR_MS: u64 = 3_600_000;
const TIMED_OUT: FlowEvent = FlowEvent::Failed(CallFailure::TimedOut);
const CLIENT: [u8; 4] = [10, 5, 1, 7];

/// A monitor whose time passes at the test's will.
struct Node {
    directory: TempDir,
    limits: Limits,
    store: Option<Store>,
    boot: Boot,
    uptime_ms: u64,
}

impl Node {
    fn new(keep_hours: u64, max_bytes: u64) -> Self {
        let mut node = Self {
            // Each write is synced.
            directory: TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).unwrap(),
            limits: Limits { keep: Duration::from_hours(keep_hours), max_bytes },
            store: None,
            boot: Boot { id: "first".to_owned(), epoch_ms: EPOCH_MS },
            uptime_ms: 1000,
        };
        node.restart();
        node
    }

    fn restart(&mut self) {
        self.store = None;
        self.store = Some(Store::open(self.directory.path(), self.limits, self.uptime_ms).unwrap());
    }

    fn pass(&mut self, time_ms: u64, fill: impl FnOnce(&mut Interval, Period)) {
        let period = Period { first_ms: self.uptime_ms, last_ms: self.uptime_ms + time_ms };
        let mut interval = Interval { boot: self.boot.clone(), covered: vec![period], ..Interval::default() };
        fill(&mut interval, period);
        self.uptime_ms = period.last_ms;
        self.store.as_mut().unwrap().append(interval, self.uptime_ms).unwrap();
    }

    fn fail(&mut self, port: u16) {
        self.pass(4000, |interval, period| interval.failures.push(failure(CLIENT, port, period)));
    }

    fn idle(&mut self, time_ms: u64) {
        (0..time_ms / 300_000).for_each(|_| self.pass(300_000, |_, _| {}));
    }

    fn read(&self, wanted: Wanted) -> NodeHistory {
        let now_ms = self.boot.epoch_ms + self.uptime_ms;
        let request = HistoryRequest { directory: None, now_ms, since_ms: 0, until_ms: now_ms, wanted };
        read_at(self.directory.path(), &request, &self.boot, self.uptime_ms).unwrap()
    }

    fn failed_ports(&self) -> Vec<u16> {
        self.read(Wanted::Counts).failures.iter().filter_map(|each| Some(each.ends.server?.port())).collect()
    }

    fn bytes_on_disk(&self) -> u64 {
        let files = fs::read_dir(self.directory.path()).unwrap();
        files.map(|file| 512 * file.unwrap().metadata().unwrap().blocks()).sum()
    }
}

fn failure(client: [u8; 4], port: u16, period: Period) -> FlowCount {
    let ends = Ends::between(client.into(), SocketAddr::from(([10, 5, 3, 20], port)), Protocol::Tcp);
    FlowCount { period: Some(period), ..FlowCount::new(ends, TIMED_OUT, 1) }
}

#[test]
fn a_journal_that_is_torn_anywhere_loses_only_what_follows() {
    let mut node = Node::new(48, 1 << 20);
    let mut sizes = Vec::new();
    let journal = |node: &Node| {
        let directory = node.directory.path();
        Kind::Journal.path(directory, Kind::Journal.numbers(directory).unwrap()[0])
    };
    for port in 1..=3 {
        node.fail(port);
        sizes.push(fs::read(journal(&node)).unwrap().len());
    }
    let (path, whole) = (journal(&node), fs::read(journal(&node)).unwrap());
    for length in 0..=whole.len() {
        fs::write(&path, &whole[..length]).unwrap();
        let written = (1..).zip(&sizes).filter(|&(_, &size)| size <= length).map(|(port, _)| port);
        assert_eq!(node.failed_ports(), written.collect_vec(), "cut at {length}");
    }
    fs::write(&path, &whole[..whole.len() - 1]).unwrap();
    node.restart();
    node.fail(4);
    assert_eq!(node.failed_ports(), [1, 2, 4]);
    assert_eq!(node.read(Wanted::Counts).covered.len(), 2, "the lost interval is a gap");
}

#[test]
fn a_kill_while_a_journal_is_moved_counts_nothing_twice() {
    let mut node = Node::new(48, 1 << 20);
    node.fail(1);
    let directory = node.directory.path().to_owned();
    let path = Kind::Journal.path(&directory, Kind::Journal.numbers(&directory).unwrap()[0]);
    let journal = fs::read(&path).unwrap();
    node.idle(300_000);
    fs::write(&path, journal).unwrap();
    for _ in 0..2 {
        assert_eq!(node.read(Wanted::Counts).failures.iter().map(|each| each.times).collect_vec(), [1]);
        node.restart();
        node.idle(300_000);
    }
}

#[test]
fn a_flood_stays_within_the_size_and_pushes_nothing_out() {
    const MAX_BYTES: u64 = 1 << 20;
    let (mut node, mut random) = (Node::new(48, MAX_BYTES), fastrand::Rng::with_seed(1));
    node.fail(5432);
    node.pass(4000, |interval, period| {
        interval.changes.push(NodeChange::at(period.last_ms, Changed::Clock { stepped_ms: 5000 }, None));
    });
    for _ in 0..150 {
        node.pass(300_000, |interval, period| {
            for _ in 0..200 {
                let count = failure(random.u32(..).to_be_bytes(), random.u16(10_000..), period);
                interval.traffic.push(FlowCount { event: FlowEvent::Accepted, period: None, ..count });
                interval.failures.push(count);
            }
        });
        let store = node.store.as_mut().unwrap();
        if let Some(number) = store.new_recording(node.uptime_ms) {
            store.add_recording(number, &[0; 12_000]).unwrap();
        }
        assert!(node.bytes_on_disk() <= MAX_BYTES);
    }
    let history = node.read(Wanted::Counts);
    assert!(node.failed_ports().contains(&5432));
    assert_eq!(history.changes.len(), 1);
    assert_eq!(history.failures.iter().map(|each| each.times).sum::<u64>(), 1 + 150 * 200);
    assert!(history.failures.iter().any(|each| each.ends.client.is_none()), "nothing is coarser");
    let first_recording = Kind::Evidence.numbers(node.directory.path()).unwrap()[0];
    assert!(first_recording < HOUR_MS / 6, "the first recording has gone");
}

#[test]
fn a_lower_limit_holds_from_the_start() {
    let mut node = Node::new(48, 64 << 20);
    for _ in 0..20 {
        let store = node.store.as_mut().unwrap();
        let number = store.new_recording(node.uptime_ms).unwrap();
        store.add_recording(number, &vec![1; 100_000]).unwrap();
    }
    node.limits.max_bytes = 1 << 20;
    node.restart();
    assert!(node.bytes_on_disk() <= 1 << 20);
}

#[test]
fn what_is_older_than_the_time_to_keep_goes() {
    let mut node = Node::new(2, 16 << 20);
    node.fail(1);
    node.idle(HOUR_MS);
    node.fail(2);
    node.idle(HOUR_MS - 300_000);
    assert_eq!(node.failed_ports(), [1, 2]);
    node.idle(HOUR_MS / 2);
    assert_eq!(node.failed_ports(), [2]);
}

#[test]
fn a_step_of_the_clock_expires_nothing_and_keeps_the_order() {
    for step_ms in [-1000 * HOUR_MS.cast_signed(), 1000 * HOUR_MS.cast_signed()] {
        let mut node = Node::new(1, 16 << 20);
        node.fail(1);
        node.boot.epoch_ms = EPOCH_MS.saturating_add_signed(step_ms);
        node.fail(2);
        node.idle(600_000);
        let history = node.read(Wanted::Counts);
        let starts = history.failures.iter().map(|each| each.period.unwrap().first_ms - node.boot.epoch_ms);
        assert_eq!(starts.collect_vec(), [1000, 5000]);
        assert_eq!(history.covered.len(), 1, "{:?}", history.covered);
    }
}

#[test]
fn a_reboot_is_a_gap() {
    let mut node = Node::new(48, 1 << 20);
    node.fail(1);
    (node.boot, node.uptime_ms) = (Boot { id: "second".to_owned(), epoch_ms: EPOCH_MS + HOUR_MS }, 1000);
    node.restart();
    node.fail(2);
    let starts = node.read(Wanted::Counts).covered.iter().map(|each| each.first_ms - EPOCH_MS).collect_vec();
    assert_eq!(starts, [1000, HOUR_MS + 1000]);
}

#[test]
fn an_address_keeps_the_name_that_it_had_then() {
    let mut node = Node::new(48, 1 << 20);
    for pod in ["shop/first", "shop/second"] {
        node.pass(4000, |interval, _| {
            interval.holders.insert(IpAddr::from(CLIENT), Holder::Pod(pod.to_owned()));
        });
    }
    let tenancies =
        node.read(Wanted::Counts).tenancies.into_iter().sorted_by_key(|each| each.period.first_ms);
    assert_eq!(
        tenancies.map(|each| (each.holder, each.period.first_ms - EPOCH_MS)).collect_vec(),
        [(Holder::Pod("shop/first".to_owned()), 1000), (Holder::Pod("shop/second".to_owned()), 5000)]
    );
}

/// A monitor wrote it in the lab, while a rule came and went.
#[test]
fn a_directory_of_version_1_opens_whole() {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("samples/history-v1");
    let boot = Boot { id: "later".to_owned(), epoch_ms: 2 * EPOCH_MS };
    let now_ms = boot.epoch_ms;
    let request =
        HistoryRequest { directory: None, now_ms, since_ms: 0, until_ms: now_ms, wanted: Wanted::Failures };
    let history = read_at(&directory, &request, &boot, 0).unwrap();
    let changes = history.changes.iter().map(|each| each.what.to_string()).join("\n");
    let rule = "the rule FORWARD -d 10.5.124.202/32 -j DROP (table ip filter)";
    assert_eq!(changes, format!("added {rule}\nremoved {rule}"));
    let total = |counts: &[FlowCount]| counts.iter().map(|each| each.times).sum::<u64>();
    assert_eq!((total(&history.failures), history.evidence.len()), (8, 1));
    assert_eq!((history.covered.len(), history.tenancies.len()), (2, 5));
    let traffic = read_at(&directory, &HistoryRequest { wanted: Wanted::Traffic, ..request }, &boot, 0);
    assert_eq!(total(&traffic.unwrap().traffic), 7);
}
