//! What a library's file says that it offers and needs, read before any of its code runs.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use ::object::{
    BinaryFormat, Object, ObjectKind, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind,
};

use super::{cannot_load, refusal};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Listing {
    /// Absolute, so that the system's loader does not go searching for a bare name.
    pub path: PathBuf,
    pub functions: BTreeSet<String>,
    /// The functions that dlbridge built. They are taken from the file, because asking the system's
    /// loader for a symbol would also find those of the library's dependencies.
    pub offered: BTreeSet<String>,
    /// The getters of documentation and metadata, named as functions are: `_doc_f`.
    pub texts: BTreeSet<String>,
    pub classes: BTreeSet<String>,
    pub exceptions: BTreeSet<String>,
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
        if file.format() == BinaryFormat::Pe {
            let damaged = |error: object::Error| not_a_library(&error.to_string());
            // A PE file's export table does not tell code from data.
            for export in file.exports().map_err(damaged)? {
                listing.note_definition(&String::from_utf8_lossy(export.name()), true);
            }
            for import in file.imports().map_err(damaged)? {
                listing.note_need(&String::from_utf8_lossy(import.name()));
            }
            return Ok(listing);
        }
        let (symbols, decoration) = match file.format() {
            BinaryFormat::MachO => (file.symbols(), "_"),
            _ => (file.dynamic_symbols(), ""),
        };
        for symbol in symbols {
            match symbol.name().ok().and_then(|it| it.strip_prefix(decoration)) {
                Some(name) if symbol.is_undefined() => listing.note_need(name),
                Some(name) => {
                    let is_data = matches!(symbol.kind(), SymbolKind::Data | SymbolKind::Tls);
                    listing.note_definition(name, !is_data);
                }
                None => {}
            }
        }
        Ok(listing)
    }

    fn note_need(&mut self, symbol: &str) {
        self.needs_tvm_runtime |= starts(symbol, &["TVMBackend"]);
        self.needs_tvm_ffi |= starts(symbol, &["TVMFFI", "TVMBackend", "_ZN3tvm3ffi"]);
    }

    fn note_definition(&mut self, symbol: &str, may_be_code: bool) {
        if starts(symbol, &["__tvm_ffi__library_", "__TVMFFI", "__TVMBackend"]) {
            self.needs_tvm_runtime |= starts(symbol, &["__TVMBackend", "__tvm_ffi__library_bin"]);
            (self.needs_tvm_ffi, self.has_context) = (true, true);
            return;
        }
        let after = |prefix| symbol.strip_prefix(prefix).filter(|_| may_be_code).map(String::from);
        if let Some(name) = after("__dlbridge_class_") {
            self.classes.insert(name);
        } else if let Some(name) = after("__dlbridge_exception_") {
            self.exceptions.insert(name);
        } else if let Some(name) = after("__dlbridge_function_") {
            self.offered.insert(name.clone());
            self.functions.insert(name);
        } else if let Some(name) = after("__tvm_ffi_") {
            let is_text = starts(&name, &["_doc_", "_metadata_"]);
            (if is_text { &mut self.texts } else { &mut self.functions }).insert(name);
        }
    }
}

fn starts(symbol: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| symbol.starts_with(prefix))
}

#[cfg(test)]
mod tests;
