//! Calls the library from Rust.

use dlbridge::Module;
use dlbridge::prelude::*;

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).ok_or_else(|| Error::value_error("name the library"))?;
    let rms_norm = Module::load(path)?.function("rms_norm")?;

    let x = Tensor::from_slice(&[1.0f32, 7.0], [2])?;
    let out = Tensor::zeros::<f32>([2])?;
    let factor: f32 = rms_norm.call((&x, &out))?;
    println!("Rust: {factor:.2} {:.2?}", out.view::<f32, 1>()?.to_vec()?);

    if let Err(error) = rms_norm.call::<f32>((&x, Tensor::zeros::<f32>([1])?)) {
        println!("Rust: {error}");
    }
    Ok(())
}
