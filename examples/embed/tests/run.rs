//! Runs the example. The first `python3` on `PATH` must have torch; `make test` sees to it.

use std::process::Command;

#[test]
fn the_model_agrees_with_rust_and_errors_arrive() {
    let output = Command::new(env!("CARGO_BIN_EXE_dlbridge-embed")).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let (summary, error) = text.split_once('\n').unwrap();
    let difference: f32 = summary.rsplit(' ').next().unwrap().parse().unwrap();
    assert!(summary.starts_with("1000 batches on 4 threads") && difference < 1e-5, "{summary}");
    assert!(error.contains("RuntimeError") && error.contains("in predict"), "{error}");
}
