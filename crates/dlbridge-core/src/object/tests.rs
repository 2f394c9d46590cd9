use std::sync::Arc;

use super::*;

#[test]
fn a_weak_reference_keeps_the_header_but_not_the_body() {
    let body = Arc::new(());
    // SAFETY: a plain object has no cell.
    let object =
        unsafe { Object::build(ObjectInfo::plain(type_index::OBJECT), 0, |_| body.clone()) };
    let header = object.as_raw();
    object.header().ref_counts.fetch_add(WEAK_ONE, Ordering::Relaxed);
    assert!(!object.is_unique());
    drop(object);
    assert_eq!(Arc::strong_count(&body), 1);
    // SAFETY: we hold the last weak reference.
    unsafe {
        assert_eq!((*header).ref_counts.load(Ordering::Relaxed), WEAK_ONE);
        delete(header, DELETE_WEAK);
    }
}

#[test]
fn the_prefix_keeps_the_offsets_that_other_copies_read() {
    let back = |field| size_of::<Prefix>() - field;
    assert_eq!(back(offset_of!(Prefix, alloc)), 8);
    assert_eq!(back(offset_of!(Prefix, wrapper)), 16);
    assert_eq!(back(offset_of!(Prefix, holds_tensors)), 19);
    assert_eq!(back(offset_of!(Prefix, may_block)), 20);
    assert_eq!(back(offset_of!(Prefix, depth)), 22);
    assert_eq!(back(offset_of!(Prefix, role)), 24);
}
