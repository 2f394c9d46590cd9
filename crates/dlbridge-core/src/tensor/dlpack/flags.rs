//! Tensors for consumers that ignore DLPack's flags.

use crate::{Error, Result, Tensor, TensorRef};

impl TensorRef {
    /// Refuses elements that are narrower than a byte but take a whole one each. Without their
    /// flag, `consumer` would read them as packed.
    #[doc(hidden)]
    pub fn check_unpadded(&self, consumer: &str) -> Result<()> {
        if self.pitch() == self.dtype().width() {
            return Ok(());
        }
        let why = "it would read the padded elements as packed";
        Err(Error::new(
            "BufferError",
            format!("a tensor ({self}) cannot be given to {consumer}: {why}"),
        ))
    }
}

impl Tensor {
    /// What `consumer` gets in place of this tensor if it is read-only and on the host: a copy.
    /// Padded elements are refused.
    #[doc(hidden)]
    pub fn stand_in_for(&self, consumer: &str) -> Result<Option<Self>> {
        self.check_unpadded(consumer)?;
        let needs_copy = self.is_read_only() && self.device().is_host() && !self.is_empty();
        needs_copy.then(|| self.copy()).transpose()
    }
}
