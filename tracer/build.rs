//! Picks the kernel programs to embed: the committed ones, unless the tests name freshly built ones.

fn main() {
    const VARIABLE: &str = "NETTRACE_BPF_OBJECT";
    let committed =
        || format!("{}/objects/nettrace.bpf.o", std::env::var("CARGO_MANIFEST_DIR").unwrap_or_default());
    println!("cargo::rerun-if-env-changed={VARIABLE}");
    println!("cargo::rustc-env={VARIABLE}={}", std::env::var(VARIABLE).unwrap_or_else(|_| committed()));
}
