//! What a library's file says that it offers and needs, read before any of its code runs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use ::object::{BinaryFormat, Object, ObjectKind, ObjectSegment, ObjectSymbol, ReadCache};

use super::{cannot_load, refusal};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Listing {
    /// Absolute, so that the system's loader does not go searching for a bare name.
    pub path: PathBuf,
    pub functions: BTreeSet<String>,
    /// The functions that dlbridge built. A look-up by name would find a dependency's too.
    pub offered: BTreeSet<String>,
    pub classes: BTreeSet<String>,
    pub needs_tvm_ffi: bool,
    /// It calls Apache TVM's runtime, for workspaces or threads.
    pub needs_tvm_runtime: bool,
    /// It has pointers for `libtvm_ffi` to fill, or device code for it to unpack.
    pub has_context: bool,
}

impl Listing {
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |error: io::Error| refusal(path, &Error::from(error));
        let not_a_library =
            |why: &str| cannot_load("OSError", path, format!("it is not a shared library ({why})"));
        let metadata = fs::metadata(path).map_err(unreadable)?;
        // Opening a pipe would wait for a writer.
        if !metadata.is_file() {
            return Err(not_a_library(if metadata.is_dir() {
                "a directory"
            } else {
                "not a file"
            }));
        }
        let data = ReadCache::new(File::open(path).map_err(unreadable)?);
        let file = object::File::parse(&data).map_err(|error| not_a_library(&error.to_string()))?;
        if file.kind() != ObjectKind::Dynamic {
            return Err(not_a_library("an object file or a program"));
        }
        // The system's loader would map the missing part, and die of SIGBUS on reading it.
        let mut ranges = file.segments().map(|segment| segment.file_range());
        if ranges.any(|(start, size)| start.saturating_add(size) > metadata.len()) {
            return Err(not_a_library("it is cut short"));
        }

        let path = std::path::absolute(path).map_err(unreadable)?;
        let mut listing = Self { path, ..Self::default() };
        let (symbols, decoration) = match file.format() {
            BinaryFormat::MachO => (file.symbols(), "_"),
            _ => (file.dynamic_symbols(), ""),
        };
        for symbol in symbols {
            if let Some(name) = symbol.name().ok().and_then(|it| it.strip_prefix(decoration)) {
                listing.note(name, !symbol.is_undefined());
            }
        }
        Ok(listing)
    }

    fn note(&mut self, symbol: &str, is_defined: bool) {
        let starts = |prefixes: &[&str]| prefixes.iter().any(|it| symbol.starts_with(it));
        if !is_defined {
            self.needs_tvm_runtime |= starts(&["TVMBackend"]);
            self.needs_tvm_ffi |= starts(&["TVMFFI", "TVMBackend", "_ZN3tvm3ffi"]);
        } else if starts(&["__tvm_ffi__library_", "__TVMFFI", "__TVMBackend"]) {
            self.needs_tvm_runtime |= starts(&["__TVMBackend", "__tvm_ffi__library_bin"]);
            (self.needs_tvm_ffi, self.has_context) = (true, true);
        } else if let Some(name) = symbol.strip_prefix("__dlbridge_class_") {
            self.classes.insert(name.into());
        } else if let Some(name) = symbol.strip_prefix("__dlbridge_function_") {
            self.offered.insert(name.into());
            self.functions.insert(name.into());
        } else if let Some(name) = symbol.strip_prefix("__tvm_ffi_")
            && !starts(&["__tvm_ffi__metadata_", "__tvm_ffi__doc_"])
        {
            self.functions.insert(name.into());
        }
    }
}
