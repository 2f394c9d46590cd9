use dlbridge::FromValue;

#[derive(FromValue)]
struct Misspelt {
    #[dlbridge(defualt)]
    rate: f64,
}

#[derive(FromValue)]
struct Unnamed(#[dlbridge(default)] f64);

#[derive(FromValue)]
#[dlbridge(default)]
struct Whole {
    rate: f64,
}

fn main() {}
