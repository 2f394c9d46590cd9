use dlbridge::layout::Dense;
use dlbridge::place::Cuda;
use dlbridge::prelude::*;

#[derive(Clone, Copy, Default)]
struct Reference(Option<&'static u8>);

impl dlbridge::Element for Reference {
    const DTYPE: DataType = DataType::of::<u64>();
}

struct Gapless;

impl Dense for Gapless {}

fn the_host_reads_a_gpu(x: TensorView<'_, f32, 1, COrder, Cuda>) -> f32 {
    x[0]
}

fn a_stream_is_made_up() -> dlbridge::Stream {
    dlbridge::Stream(8)
}

fn a_description_is_changed(x: &Tensor) {
    x.as_dlpack().byte_offset = 1 << 40;
}

fn main() {}
