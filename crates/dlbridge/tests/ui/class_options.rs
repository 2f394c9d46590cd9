use std::sync::Arc;

use dlbridge::{Function, Handle, Traverse};

struct Ignored;

#[dlbridge::class(subclass, frozen)]
impl Ignored {
    pub fn __del__(&self) {}
    pub fn __richcmp__(&self) {}
    pub fn __setstate__(&mut self, _state: i32) {}
    fn __len__(&self) -> usize {
        0
    }
    pub fn late(&self, _x: i32, #[this] _this: Handle<Self>) {}
    // Any library may define a protocol.
    pub fn __my_protocol__(&self) {}
}

#[derive(Traverse)]
struct Shares(Arc<Function>);

#[derive(Traverse)]
struct Unseen(Function);

#[dlbridge::class]
impl Unseen {}

struct Locked(i32);

#[dlbridge::class]
impl Locked {
    pub fn clear(&mut self) {}
}

fn without_the_lock(handle: &Handle<Locked>) -> &Locked {
    handle
}

fn release_on_another_thread(handle: &Handle<Locked>) {
    let guard = handle.write().unwrap();
    std::thread::scope(|scope| drop(scope.spawn(move || drop(guard))));
}

fn main() {}
