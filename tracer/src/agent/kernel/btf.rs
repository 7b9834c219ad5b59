//! What the programs must know about the running kernel, from its own type information.

use std::{
    collections::{BTreeMap, HashMap},
    fs::{self, File},
    path::Path,
};

use anyhow::{Context as _, Result, bail, ensure};
use bytemuck::Zeroable as _;
use memmap2::MmapOptions;
use tracer_ebpf::{
    config::{FILTERS, FUNCTION_PROGRAMS, KPROBES, Layout},
    connections::SocketLayout,
};
use wildmatch::WildMatch;

use super::type_table::{Type, TypeTable, kind};
use crate::agent::node_files;

const DIRECTORY: &str = "/sys/kernel/btf";
const MAX_FILE_MIB: u64 = 64;
/// Those that hold a probed function, where they are not built in.
const MODULES: [&str; 6] = ["nf_nat", "nf_conntrack", "nf_tables", "ip_tables", "ebtables", "ipv6"];
/// The busiest, which have programs that load a packet's bytes themselves.
const FAST_TRACEPOINTS: [&str; 2] = ["netif_receive_skb", "net_dev_queue"];

pub struct KernelTypes {
    /// Without what only kprobes need.
    pub layout: Layout,
    /// The file that it came from, which may describe another kernel.
    pub foreign: Option<String>,
    /// The ids of their types. Empty where the verifier would refuse those programs.
    pub fast_tracepoints: BTreeMap<u32, &'static str>,
    /// By number, which differs from kernel to kernel.
    pub drop_reasons: HashMap<u32, String>,
}

/// The bytes are let go after each use, since they would be half of an agent's memory.
struct Source {
    bytes: Box<dyn AsRef<[u8]>>,
    is_mapped: bool,
    is_foreign: bool,
}

impl Source {
    fn open(fallback: Option<&str>) -> Result<Self> {
        let path = Path::new(DIRECTORY).join("vmlinux");
        let Ok(own) = File::open(&path) else {
            let path = fallback.context("the kernel has no BTF, and --btf names none")?;
            let bytes = Box::new(from_file(path).with_context(|| format!("--btf {path}"))?);
            return Ok(Self { bytes, is_mapped: false, is_foreign: true });
        };
        // SAFETY: the kernel never changes its BTF.
        Ok(match unsafe { MmapOptions::new().map_copy_read_only(&own) } {
            Ok(mapped) => Self { bytes: Box::new(mapped), is_mapped: true, is_foreign: false },
            Err(_) => Self { bytes: Box::new(fs::read(path)?), is_mapped: false, is_foreign: false },
        })
    }

    fn table(&self) -> Result<TypeTable<'_>> {
        TypeTable::index((*self.bytes).as_ref(), None).context("the kernel's BTF cannot be read")
    }
}

fn from_file(path: &str) -> Result<Vec<u8>> {
    let path = node_files::path(path);
    let file = fs::metadata(&path)?;
    ensure!(
        file.is_file() && file.len() <= MAX_FILE_MIB << 20,
        "it is not a file of at most {MAX_FILE_MIB} MiB"
    );
    let bytes = fs::read(path)?;
    if TypeTable::index(&bytes, None).is_err() {
        bail!("it is not raw BTF, which `pahole --btf_encode_detached` makes from a vmlinux");
    }
    Ok(bytes)
}

impl KernelTypes {
    /// `fallback` names a file on the node, for a kernel that has no BTF of its own.
    pub fn read(fallback: Option<&str>) -> Result<Self> {
        let source = Source::open(fallback)?;
        let btf = &source.table()?;
        let tracepoint = |name: &str| btf.definitions(&format!("btf_trace_{name}")).next();
        // The first parameter of a tracepoint's type is the tracer's own context.
        let has_drop_reason = tracepoint("kfree_skb").is_some_and(|each| each.parameters().count() > 3);
        let (argument_registers, return_register) = registers(btf)?;
        let layout = Layout {
            skb_dev: offset(btf, "sk_buff.dev")?,
            skb_sk: offset(btf, "sk_buff.sk")?,
            skb_dst: offset(btf, "sk_buff._skb_refdst")?,
            skb_head: offset(btf, "sk_buff.head")?,
            skb_data: offset(btf, "sk_buff.data")?,
            skb_tail: offset(btf, "sk_buff.tail")?,
            skb_network_header: offset(btf, "sk_buff.network_header")?,
            skb_protocol: offset(btf, "sk_buff.protocol")?,
            skb_mark: offset(btf, "sk_buff.mark")?,
            skb_iif: offset(btf, "sk_buff.skb_iif")?,
            skb_cb: offset(btf, "sk_buff.cb")?,
            dev_name: offset(btf, "net_device.name")?,
            dev_ifindex: offset(btf, "net_device.ifindex")?,
            dev_net: offset(btf, "net_device.nd_net.net")?,
            sock_net: offset(btf, "sock.__sk_common.skc_net.net")?,
            dst_dev: offset(btf, "dst_entry.dev")?,
            net_inum: offset(btf, "net.ns.inum")?,
            hook_state_hook: offset(btf, "nf_hook_state.hook")?,
            skb_len: offset(btf, "sk_buff.len")?,
            sock_backlog: offset(btf, "sock.sk_ack_backlog")?,
            sock_max_backlog: offset(btf, "sock.sk_max_ack_backlog")?,
            has_drop_reason: has_drop_reason.into(),
            argument_registers,
            return_register,
            instruction_register: offset(btf, "pt_regs.ip").or_else(|_| offset(btf, "pt_regs.pc"))?,
            ..Layout::zeroed()
        };
        // BTF can be mapped from one release before the verifier takes them, and older ones are spared the attempt.
        let fast = FAST_TRACEPOINTS.into_iter().filter(|_| source.is_mapped);
        Ok(Self {
            layout,
            foreign: fallback.filter(|_| source.is_foreign).map(str::to_owned),
            fast_tracepoints: fast.filter_map(|name| Some((tracepoint(name)?.id, name))).collect(),
            drop_reasons: if has_drop_reason { drop_reasons(btf) } else { HashMap::new() },
        })
    }

    /// `work` gets the kernel's types, and then those of the modules that `is_wanted` picks.
    fn with_modules<T>(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        work: impl FnOnce(&[&TypeTable]) -> T,
    ) -> Result<T> {
        let source = Source::open(self.foreign.as_deref())?;
        let kernel = source.table()?;
        let files = fs::read_dir(DIRECTORY).into_iter().flatten().flatten();
        let files: Vec<Vec<u8>> = files
            .filter(|file| file.file_name().to_str().is_some_and(&is_wanted))
            .filter_map(|file| fs::read(file.path()).ok())
            .collect();
        let modules: Vec<TypeTable> =
            files.iter().filter_map(|bytes| TypeTable::index(bytes, Some(&kernel)).ok()).collect();
        Ok(work(&std::iter::once(&kernel).chain(&modules).collect::<Vec<_>>()))
    }

    pub fn kprobe_layout(&self) -> Result<Layout> {
        self.with_modules(|name| MODULES.contains(&name), |tables| self.completed_from(tables))
    }

    fn completed_from(&self, tables: &[&TypeTable]) -> Layout {
        let probed = KPROBES.map(|each| each.functions[0]);
        let filters = FILTERS.map(|each| each.functions[0]);
        let functions: HashMap<&str, Type> = (tables.iter().flat_map(|btf| btf.functions()))
            .map(|function| (function.name(), function))
            .filter(|(name, _)| probed.contains(name) || filters.contains(name))
            .collect();
        let argument = |function: &str, pointee: &str| position(*functions.get(function)?, pointee);
        let register = |argument: usize| self.layout.argument_registers.get(argument).copied().unwrap_or(0);
        let of_nftables = |path: &str| tables.iter().find_map(|btf| offset(btf, path).ok());
        let paths = ["nft_chain.name", "nft_chain.table", "nft_table.name", "nft_table.family"];
        let [chain_name, chain_table, table_name, table_family] = match paths.map(of_nftables) {
            all if all.contains(&None) => [0; 4],
            all => all.map(Option::unwrap_or_default),
        };
        Layout {
            hook_state_register: register(argument("nf_hook_slow", "nf_hook_state").unwrap_or(1)),
            skb_registers: KPROBES.map(|each| {
                register(argument(each.functions[0], "sk_buff").unwrap_or(each.usual_skb_argument))
            }),
            filter_registers: filters
                .map(|function| argument(function, "sk_buff").unwrap_or(0))
                .map(|packet| [register(packet), register(packet + 1)]),
            chain_name,
            chain_table,
            table_name,
            table_family,
            ..self.layout
        }
    }

    /// The functions of the kernel and its modules that one of these patterns names, each with the argument that is its packet.
    pub fn packet_functions(&self, patterns: &[String]) -> Result<BTreeMap<String, usize>> {
        let patterns: Vec<WildMatch> = patterns.iter().map(|pattern| WildMatch::new(pattern)).collect();
        self.with_modules(
            |name| name != "vmlinux",
            |tables| {
                (tables.iter().flat_map(|btf| btf.functions()))
                    .filter(|function| patterns.iter().any(|pattern| pattern.matches(function.name())))
                    .filter_map(|function| Some((function.name().to_owned(), position(function, "sk_buff")?)))
                    .filter(|&(_, argument)| argument < FUNCTION_PROGRAMS.len())
                    .collect()
            },
        )
    }
}

/// Only from the kernel's own BTF, since no trial could show that a file's is right.
pub fn socket_layout() -> Result<SocketLayout> {
    let source = Source::open(None).ok().context("the kernel has no BTF")?;
    let btf = &source.table()?;
    // It fails on any other processor, whose pointers the program would misread.
    registers(btf)?;
    let common = |member: &str| offset(btf, &format!("sock.__sk_common.{member}"));
    Ok(SocketLayout {
        net: common("skc_net.net")?,
        family: common("skc_family")?,
        client_v4: common("skc_rcv_saddr")?,
        server_v4: common("skc_daddr")?,
        // A kernel may be built without IPv6.
        client_v6: common("skc_v6_rcv_saddr").unwrap_or(0),
        server_v6: common("skc_v6_daddr").unwrap_or(0),
        client_port: offset(btf, "inet_sock.inet_sport")?,
        server_port: common("skc_dport")?,
        protocol: offset(btf, "sock.sk_protocol")?,
        max_backlog: offset(btf, "sock.sk_max_ack_backlog")?,
        uid: offset(btf, "sock.sk_uid")?,
        error: offset(btf, "sock.sk_err")?,
        timeouts: offset(btf, "inet_connection_sock.icsk_retransmits")?,
        timeout: offset(btf, "inet_connection_sock.icsk_rto")?,
        last_received: offset(btf, "inet_connection_sock.icsk_ack.lrcvtime")?,
        last_sent: offset(btf, "tcp_sock.lsndtime")?,
        last_acknowledged: offset(btf, "tcp_sock.rcv_tstamp")?,
        unacknowledged: offset(btf, "tcp_sock.packets_out")?,
        retransmits: offset(btf, "tcp_sock.total_retrans")?,
        segments_sent: offset(btf, "tcp_sock.data_segs_out")?,
        segments_received: offset(btf, "tcp_sock.data_segs_in")?,
        bytes_received: offset(btf, "tcp_sock.bytes_received")?,
        early_segments: offset(btf, "tcp_sock.out_of_order_queue.rb_node")?,
        round_trip: offset(btf, "tcp_sock.srtt_us")?,
        window: offset(btf, "tcp_sock.rcv_ssthresh")?,
        net_inum: offset(btf, "net.ns.inum")?,
        task_leader: offset(btf, "task_struct.group_leader")?,
        task_name: offset(btf, "task_struct.comm")?,
    })
}

/// The struct or union behind any typedefs, qualifiers and pointers.
fn composite(of: Type) -> Option<Type> {
    of.chain().find(|each| matches!(each.kind(), kind::STRUCT | kind::UNION))
}

/// The byte offset of `struct.member.member`.
fn offset(btf: &TypeTable, path: &str) -> Result<u32> {
    let (root, members) = path.split_once('.').unwrap_or((path, ""));
    let walk = |root| {
        members.split('.').try_fold((0_u32, root), |(bits, parent), name| {
            member(composite(parent)?, name, 0).map(|(more, inner)| (bits.saturating_add(more), inner))
        })
    };
    let found = btf.definitions(root).find_map(walk);
    Ok(found.with_context(|| format!("the kernel's BTF lacks {path}"))?.0 / 8)
}

/// A member's offset in bits and its type, looking inside anonymous structs and unions.
fn member<'a>(parent: Type<'a>, name: &str, depth: u8) -> Option<(u32, Type<'a>)> {
    const DEEPEST: u8 = 8;
    parent.members().find_map(|(own, of, bits)| match own {
        "" if depth < DEEPEST => {
            member(composite(of)?, name, depth + 1).map(|(more, inner)| (bits.saturating_add(more), inner))
        }
        own => (own == name).then_some((bits, of)),
    })
}

/// The position of a function's first argument that points to this struct. A pointer to a pointer does not count.
fn position(function: Type, pointee: &str) -> Option<usize> {
    function.parameters().position(|parameter| {
        parameter.is_some_and(|parameter| {
            composite(parameter).is_some_and(|target| target.name() == pointee)
                && parameter.chain().filter(|each| each.kind() == kind::POINTER).count() == 1
        })
    })
}

/// Where in `pt_regs` the arguments and the result are. That goes by the kernel's processor, which need not be
/// this program's: 32-bit systems often run on 64-bit kernels.
fn registers(btf: &TypeTable) -> Result<([u32; FUNCTION_PROGRAMS.len()], u32)> {
    let at = |name: &str| offset(btf, &format!("pt_regs.{name}"));
    if at("r15").is_ok() {
        Ok(([at("di")?, at("si")?, at("dx")?, at("cx")?, at("r8")?], at("ax")?))
    } else if at("pstate").is_ok() {
        let first = at("regs")?;
        Ok(([0, 8, 16, 24, 32].map(|offset| first + offset), first))
    } else {
        bail!("nettrace reads kernel memory only on x86_64 and aarch64")
    }
}

fn drop_reasons(btf: &TypeTable) -> HashMap<u32, String> {
    let variants = btf.definitions("skb_drop_reason").take(1).flat_map(Type::variants);
    variants
        .filter_map(|(name, number)| Some((number, name.strip_prefix("SKB_DROP_REASON_")?.to_owned())))
        .filter(|(_, name)| name != "NOT_SPECIFIED")
        .collect()
}
