/// A sum that grows.
struct Total(Vec<i64>);

#[dlbridge::class]
impl Total {
    #[new]
    pub fn new(terms: Vec<i64>) -> Self {
        Self(terms)
    }

    #[getter]
    pub fn terms(&self) -> Vec<i64> {
        self.0.clone()
    }

    pub fn pairs(&self) -> impl Iterator<Item = (usize, i64)> + use<> {
        self.0.clone().into_iter().enumerate()
    }

    pub fn __getnewargs__(&self) -> (Vec<i64>,) {
        (self.terms(),)
    }
}

#[dlbridge::exception(base = "ValueError")]
#[derive(Debug)]
struct Empty {
    size: usize,
}

impl std::fmt::Display for Empty {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("there are no terms")
    }
}

impl std::error::Error for Empty {}

#[dlbridge::export]
fn ends(terms: Vec<i64>) -> Result<(i64, i64), Empty> {
    terms
        .first()
        .copied()
        .zip(terms.last().copied())
        .ok_or(Empty { size: 0 })
}

#[dlbridge::export]
fn negate_into(
    #[shape(n)] x: TensorView<'_, f64, 1>,
    #[shape(n)] mut y: TensorMut<'_, f64, 1>,
) -> Result<()> {
    zip((&mut y, &x))?.for_each(|(y, x)| *y = -x);
    Ok(())
}
