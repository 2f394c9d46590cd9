struct Counter(i32);

#[dlbridge::class]
impl Counter {
    pub fn finish(self) -> i32 {
        self.0
    }

    #[new]
    pub fn new(&self) -> Self {
        Self(0)
    }

    #[getter]
    fn private(&self) {}

    #[setter]
    pub fn set_count(&self, _count: i32) {}
}

#[derive(dlbridge::FromValue)]
enum Shape {
    Circle(f64),
    #[dlbridge(rename = "circle")]
    Disc,
}

#[derive(dlbridge::IntoValue)]
struct Nothing;

fn main() {}
