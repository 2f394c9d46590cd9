//! Damaged libraries are only listed here, since loading one would run it.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use super::Listing;

fn temporary(name: &str) -> PathBuf {
    env::temp_dir().join(format!("dlbridge-{}-{name}", process::id()))
}

fn compile(name: &str) -> PathBuf {
    const SOURCE: &str = "
        int TVMFFIErrorSetRaised(void);
        int __tvm_ffi_f(void) { return TVMFFIErrorSetRaised(); }
        void __tvm_ffi__doc_f(void) {}
        void __tvm_ffi__metadata_f(void) {}
        void __dlbridge_function_g(void) {}
        void __dlbridge_class_C(void) {}
        int __tvm_ffi_datum = 1, __tvm_ffi__doc_g = 1;
    ";
    let (source, library) = (temporary(&format!("{name}.c")), temporary(name));
    fs::write(&source, SOURCE).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-Wl,-z,noseparate-code", "-o"]).args([&library, &source]);
    assert!(compiler.status().unwrap().success());
    fs::remove_file(source).unwrap();
    library
}

/// Overwrites words of `library`, and perhaps cuts it short. Both outcomes must occur.
fn fuzz(library: &Path) {
    let setting = |name| env::var(name).ok().map(|number| number.parse::<u32>().unwrap());
    let config = Config {
        cases: setting("DLBRIDGE_FUZZ_CASES").unwrap_or(2000),
        rng_seed: RngSeed::Fixed(setting("DLBRIDGE_FUZZ_SEED").unwrap_or(0).into()),
        failure_persistence: None,
        ..Config::default()
    };
    let whole = fs::read(library).unwrap();
    let damaged = temporary(&format!("damaged-{}", library.file_name().unwrap().display()));
    // Every format keeps its tables near one of its ends.
    let place = (any::<bool>(), 0..1024usize);
    let word = prop_oneof![select(vec![0, 1, 1 << 31, u32::MAX]), 0..4096u32, any::<u32>()];
    let damage = (vec((place, word), 1..8), proptest::option::weighted(0.1, any::<Index>()));
    let outcomes = std::cell::Cell::new([false; 2]);
    let outcome = TestRunner::new(config).run(&damage, |(edits, cut)| {
        let mut bytes = whole.clone();
        let (words, _) = bytes.as_chunks_mut::<4>();
        for ((from_the_end, index), word) in edits {
            let index = index % words.len();
            words[if from_the_end { words.len() - 1 - index } else { index }] = word.to_le_bytes();
        }
        bytes.truncate(cut.map_or(whole.len(), |cut| cut.index(whole.len())));
        fs::write(&damaged, bytes).unwrap();
        let refusal = Listing::read(&damaged).err();
        let mut seen = outcomes.get();
        seen[usize::from(refusal.is_some())] = true;
        outcomes.set(seen);
        if let Some(error) = refusal {
            prop_assert!(error.message().contains("not a shared library"), "{error}");
        }
        Ok(())
    });
    fs::remove_file(damaged).unwrap();
    outcome.unwrap();
    assert_eq!(outcomes.get(), [true; 2]);
}

#[test]
#[cfg(target_os = "linux")]
fn only_code_is_listed() {
    let library = compile("listed");
    let listing = Listing::read(&library).unwrap();
    fs::remove_file(library).unwrap();
    assert_eq!(Vec::from_iter(listing.functions), ["f", "g"]);
    assert_eq!(Vec::from_iter(listing.offered), ["g"]);
    assert_eq!(Vec::from_iter(listing.texts), ["_doc_f", "_metadata_f"]);
    assert_eq!(Vec::from_iter(listing.classes), ["C"]);
    assert!(listing.needs_tvm_ffi && !listing.needs_tvm_runtime && !listing.has_context);
}

#[test]
#[cfg(target_os = "linux")]
fn a_damaged_library_is_listed_or_refused() {
    let library = compile("fuzzed");
    fuzz(&library);
    fs::remove_file(library).unwrap();
}

#[test]
#[ignore = "scripts/check-targets runs this on apache-tvm-ffi's library for each system"]
fn a_library_of_another_system() {
    let library = PathBuf::from(env::var_os("DLBRIDGE_TESTING_LIBRARY").unwrap());
    let listing = Listing::read(&library).unwrap();
    assert!(listing.needs_tvm_ffi && !listing.has_context);
    assert!(listing.functions.contains("testing_dll_schema_id_int"), "{:?}", listing.functions);
    fuzz(&library);
}
