//! Lets the binary find a libpython that is not in a system folder.

fn main() {
    pyo3_build_config::add_libpython_rpath_link_args();
}
