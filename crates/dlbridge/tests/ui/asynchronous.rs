use std::rc::Rc;

use dlbridge::prelude::*;

#[dlbridge::export]
async fn not_send() -> i64 {
    let count = Rc::new(1);
    std::future::ready(()).await;
    *count
}

#[dlbridge::export]
async fn keeps_for_ever(_x: TensorView<'static, f32>) {}

struct Client;

#[dlbridge::class]
impl Client {
    #[new]
    pub async fn new() -> Self {
        Self
    }
}

fn main() {}
