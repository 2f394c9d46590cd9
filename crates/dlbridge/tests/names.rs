//! Importing dlbridge's traits hides none of a user's own methods.

use std::io::Write;

use dlbridge::IntoValue;

#[derive(IntoValue)]
struct Report {
    title: String,
}

impl Report {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self.title.bytes());
    }
}

#[test]
fn write_still_means_what_it_did() {
    let mut out = Vec::new();
    assert_eq!(out.write(b"a ").unwrap(), 2);
    Report { title: "report".into() }.write(&mut out);
    assert_eq!(out, b"a report");
}
