//! Finds the tensor of a Python object: a borrow where that is safe, else a share or a conversion.

use dlbridge_core::for_python::{Read, Scratch};
use dlbridge_core::{DataType, FromValue, Source, Tensor, TensorRef};

use super::PySource;
use crate::convert::Route;
use crate::cpython::class_of;
use crate::tensor::{self, Adapter, array_likes, fast_path};

impl<'a> PySource<'_, 'a> {
    #[inline(always)]
    pub(super) fn borrow_quickly(
        &self,
        dtype: DataType,
        rank: Option<usize>,
    ) -> Option<(&'a TensorRef, &'a Scratch)> {
        let argument = self.kept.get().filter(|_| self.is_argument);
        if argument.is_none() && self.frame.scratch().is_lasting() {
            return None;
        }
        let (tensor, class) =
            fast_path::borrow_quickly(self.object, argument, self.frame, dtype, rank)?;
        self.frame.note_lasting_tensor_class(class);
        if self.size_matters {
            self.frame.count(tensor);
        }
        Some((tensor, self.frame.scratch()))
    }

    #[inline(always)]
    pub(super) fn borrow_tensor(&self, only_reads: bool) -> Read<Option<&'a TensorRef>> {
        if self.frame.scratch().is_lasting() {
            return self.tensor_ref_by_route(only_reads);
        }
        let object = self.kept();
        let Some(tensor) = fast_path::borrow(object, self.frame)? else {
            return self.tensor_ref_by_route(only_reads);
        };
        self.frame.note_lasting_tensor_class(class_of(object));
        self.frame.count(tensor);
        Ok(Some(tensor))
    }

    #[inline(never)]
    fn tensor_ref_by_route(&self, only_reads: bool) -> Read<Option<&'a TensorRef>> {
        let route = self.route()?;
        // Python runs while an async function does, so that needs a share in the memory.
        if let Route::Tensor(adapter) = route
            && !self.frame.scratch().is_lasting()
            && let Some(tensor) = (adapter.borrow)(self.kept(), self.frame)?
        {
            self.frame.note_tensor_class(Some(class_of(self.object)));
            self.frame.count(tensor);
            return Ok(Some(tensor));
        }
        match route.adapter() {
            Some(adapter) if self.erased.get().is_none() => {
                let import =
                    adapter.import_to_read.filter(|_| only_reads).unwrap_or(adapter.import);
                let adapter = &Adapter { import, ..*adapter };
                let tensor = tensor::import(adapter, self.object, self.frame)?;
                Ok(Some(self.frame.scratch().keep::<Tensor>(tensor)))
            }
            None if route.may_be_array_like() => {
                Ok(array_likes::share(self.object, self.frame)?.map(|it| self.keep_tensor(it)))
            }
            _ => self.native()?.map_or(Ok(None), |reader| reader.tensor_ref()),
        }
    }

    #[inline]
    pub(super) fn borrow_or_convert(&self) -> Read<Option<&'a TensorRef>> {
        let (object, frame, route) = (self.object, self.frame, self.route()?);
        let converted = match route.adapter() {
            Some(adapter) => match self.tensor_to_read() {
                Err(refusal) => {
                    Some(array_likes::convert_refused(adapter, object, frame, refusal)?)
                }
                outcome => return outcome,
            },
            None => match self.native()? {
                Some(reader) if !route.may_be_array_like() => return reader.tensor_ref(),
                _ => {
                    let converted = array_likes::convert(object, route, frame)?;
                    match &converted {
                        Some(tensor) => frame.count(tensor),
                        // The caller makes a tensor of a sequence, perhaps in another library.
                        None if !matches!(route, Route::Leaf(_)) => frame.lose_count(),
                        None => {}
                    }
                    converted
                }
            },
        };
        Ok(converted.map(|tensor| self.keep_tensor(tensor)))
    }

    pub(super) fn share_tensor(&self) -> Read<Option<Tensor>> {
        match self.route()? {
            route if route.may_be_array_like() => array_likes::share(self.object, self.frame),
            _ if self.erased.get().is_some() => {
                self.native()?.map_or(Ok(None), |reader| reader.tensor())
            }
            Route::Wrapper | Route::Moved => Ok(Tensor::take(self.convert()?).ok()),
            route => route
                .adapter()
                .map(|adapter| tensor::import(adapter, self.object, self.frame))
                .transpose(),
        }
    }
}
