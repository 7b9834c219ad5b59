fn main() -> std::process::ExitCode {
    nettrace::cli::run()
}
