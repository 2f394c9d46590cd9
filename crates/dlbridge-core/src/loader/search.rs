//! Where the libraries of TVM's Python packages are, found without running Python.

use std::env;
use std::path::{Path, PathBuf};

use libloading::library_filename;

pub(super) const VARIABLE: &str = "DLBRIDGE_LIBTVM_FFI";

/// Where to look for `libtvm_ffi` and `libtvm_runtime`.
pub struct Search {
    /// The path of `libtvm_ffi`, if the user has stated one.
    pub stated: Option<PathBuf>,
    /// Directories that hold Python packages. `None` stands for the active environment's.
    pub sites: Option<Vec<PathBuf>>,
}

impl Search {
    pub(super) fn in_environment(stated: Option<PathBuf>) -> Self {
        Self { stated, sites: None }
    }

    pub(super) fn tvm_ffi(&self) -> Option<PathBuf> {
        let from_variable = || env::var_os(VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from);
        self.stated.clone().or_else(from_variable).or_else(|| self.installed("tvm_ffi", "tvm_ffi"))
    }

    pub(super) fn tvm_runtime(&self) -> Option<PathBuf> {
        let beside = self.tvm_ffi().map(|it| it.with_file_name(library_filename("tvm_runtime")));
        beside.filter(|path| path.is_file()).or_else(|| self.installed("tvm", "tvm_runtime"))
    }

    fn installed(&self, package: &str, library: &str) -> Option<PathBuf> {
        let sites = self.sites.clone().unwrap_or_else(active_sites);
        let file = |site: &PathBuf| site.join(package).join("lib").join(library_filename(library));
        sites.iter().map(file).find(|path| path.is_file())
    }
}

/// The package directories of an activated environment, and of the first `python3` on `PATH`.
fn active_sites() -> Vec<PathBuf> {
    let python = if cfg!(windows) { "python.exe" } else { "python3" };
    let activated = ["VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .find(|directory| directory.join(python).is_file())
        .and_then(|directory| prefix_of(&directory).map(Path::to_path_buf));
    // A relative prefix would load code from wherever the process happens to run.
    let prefixes = activated.map(PathBuf::from).chain(on_path).filter(|it| it.is_absolute());
    prefixes.flat_map(|prefix| sites_under(&prefix)).collect()
}

/// On Windows only a virtual environment keeps its interpreter in a directory below its prefix.
fn prefix_of(programs: &Path) -> Option<&Path> {
    if cfg!(windows) && !programs.ends_with("Scripts") { Some(programs) } else { programs.parent() }
}

fn sites_under(prefix: &Path) -> Vec<PathBuf> {
    if cfg!(windows) {
        return vec![prefix.join("Lib").join("site-packages")];
    }
    let entries = prefix.join("lib").read_dir().into_iter().flatten().flatten();
    entries
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"))
        .flat_map(|entry| ["site-packages", "dist-packages"].map(|name| entry.path().join(name)))
        .collect()
}
