#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| nettrace_fuzz::dns::check(input));
