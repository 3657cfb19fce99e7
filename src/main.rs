fn main() -> std::process::ExitCode {
    keyferry::cli::main()
}
