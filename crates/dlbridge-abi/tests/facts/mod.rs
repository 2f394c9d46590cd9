//! Has a C compiler check what Rust declares against a header of a Python package.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::{env, fs};

/// C expressions with the values that Rust expects of them.
pub type Facts = Vec<(String, i64)>;

pub fn field_size<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

macro_rules! layouts {
    ($($rust:ident as $c:ident { $($field:ident $(as $c_field:ident)?),* })*) => {{
        let mut facts = Vec::new();
        $(
            let c = stringify!($c);
            facts.push((format!("sizeof({c})"), size_of::<$rust>()));
            facts.push((format!("_Alignof({c})"), align_of::<$rust>()));
            $(
                let field = [$(stringify!($c_field),)? stringify!($field)][0];
                facts.push((format!("offsetof({c}, {field})"), std::mem::offset_of!($rust, $field)));
                facts.push((format!("sizeof((({c}*)0)->{field})"), $crate::facts::field_size(|s: &$rust| &s.$field)));
            )*
        )*
        facts.into_iter().map(|(c, value)| (c, value as i64)).collect()
    }};
}

macro_rules! constants {
    ($($c:ident = $rust:expr),* $(,)?) => {
        vec![$((stringify!($c).to_owned(), $rust as i64)),*]
    };
}

/// The headers of `package` in `PYO3_PYTHON`, or else in `python3`.
pub fn include_dir(package: &str) -> PathBuf {
    let python = env::var("PYO3_PYTHON").unwrap_or_else(|_| "python3".into());
    let find = format!(
        "import importlib.util as u; print(u.find_spec('{package}').submodule_search_locations[0])"
    );
    let found = Command::new(&python).args(["-c", &find]).output().unwrap();
    assert!(found.status.success(), "{python} lacks {package}");
    Path::new(str::from_utf8(&found.stdout).unwrap().trim()).join("include")
}

/// Compiles a file called `name` that asserts `facts`.
pub fn compile(name: &str, header: &str, include_dir: &Path, facts: &Facts) -> Output {
    let mut source = format!("#include <stddef.h>\n#include <{header}>\n");
    for (c, value) in facts {
        writeln!(source, "_Static_assert({c} == {value}, \"{c}\");").unwrap();
    }
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    fs::write(&path, source).unwrap();
    Command::new(env::var("CC").unwrap_or_else(|_| "cc".into()))
        .args(["-std=c11", "-fsyntax-only", "-I"])
        .args([include_dir, &path])
        .output()
        .unwrap()
}
