//! Gives this crate PyO3's `cfg`s for the Python version.

fn main() {
    pyo3_build_config::use_pyo3_cfgs();
}
