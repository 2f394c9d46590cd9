//! A Rust host with no Python in it. `tests/libraries` builds the libraries and runs each check.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::thread;

use dlbridge::prelude::*;
use dlbridge::tvm_ffi::{ForeignClass, ForeignObject};
use dlbridge::{Module, Status};

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["ours", path] => ours(path),
        ["theirs", path] => theirs(Module::load(path)?),
        ["theirs", path, libtvm_ffi] => theirs(Module::load_with_tvm_ffi(path, libtvm_ffi)?),
        ["kernel", path] => kernel(Module::load(path)?),
        ["classes", path] => Module::load(path).and_then(|_| classes()),
        _ => Err(Error::value_error("unknown check")),
    }
}

/// The ABI's error has no status, so only the very same object can bring this one back.
fn failing() -> Function {
    Function::new(|| Err::<(), _>(Error::value_error("ours").with_status(Status::DataLoss)))
}

fn ours(path: &str) -> Result<()> {
    // The first loads race.
    let modules = thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(|| Module::load(path))).map(|it| it.join().unwrap())
    });
    let module = modules.into_iter().collect::<Result<Vec<_>>>()?[0];
    assert!(module.functions().is_sorted() && module.functions().any(|name| name == "greet"));
    assert!(module.classes().is_sorted() && module.classes().any(|name| name == "Counter"));
    assert!(!module.classes().any(|name| name == "greet"));
    assert_eq!(module.doc("panic"), Some("Panics."));
    assert_eq!(module.doc("fail"), None);
    assert_eq!(module.function("absent").unwrap_err().kind(), "AttributeError");

    let greet = module.function("greet")?;
    assert_eq!(greet.call_with_keywords::<String>(("a",), [("greeting", "b")])?, "b, a");
    let error = module.function("apply_on_thread")?.call::<()>((failing(),)).unwrap_err();
    assert_eq!(error.status(), Status::DataLoss);

    let counter: Value = module.function("Counter")?.call((1,))?;
    module.function("Counter.set_count")?.call::<()>((&counter, 40))?;
    module.function("Counter.add")?.call::<()>((&counter, 2))?;
    assert_eq!(module.function("Counter.count")?.call::<i64>((&counter,))?, 42);

    // Host and library have one borrow table.
    let (x, fill) = (Tensor::zeros::<f32>([2])?, module.function("fill_f32")?);
    let view = x.view::<f32, 1>()?;
    assert!(fill.call::<()>((&x, 1.0)).is_err());
    drop(view);
    fill.call((&x, 1.0))
}

fn theirs(module: Module) -> Result<()> {
    assert_eq!(module.function("add")?.call::<i64>((1, 2))?, 3);
    assert_eq!(module.doc("add"), Some("Adds two ints."));
    let error = module.function("fail")?.call::<()>(()).unwrap_err();
    assert_eq!(error.to_string(), "IndexError: theirs");

    let caller = thread::current().id();
    let is_elsewhere = Function::new(move || thread::current().id() != caller);
    assert!(module.function("call_on_thread")?.call::<bool>((is_elsewhere,))?);
    for name in ["call", "call_on_thread"] {
        let error = module.function(name)?.call::<()>((failing(),)).unwrap_err();
        assert_eq!(error.status(), Status::DataLoss);
    }
    let allocated: Tensor = module.function("iota")?.call((3, Device::CPU))?;
    assert_eq!(allocated.view::<f32, 1>()?.to_vec()?, [0.0, 1.0, 2.0]);
    Ok(())
}

fn kernel(module: Module) -> Result<()> {
    let (x, out) = (Tensor::from_slice(&[1.0f32, 2.0], [2])?, Tensor::zeros::<f32>([2])?);
    module.function("flip")?.call::<()>((&x, &out))?;
    assert_eq!(out.view::<f32, 1>()?.to_vec()?, [4.0, 2.0]);
    Ok(())
}

/// The classes of `libtvm_ffi_testing`.
fn classes() -> Result<()> {
    let pair = ForeignClass::named("testing.TestIntPair")?.construct((1, 2))?;
    assert_eq!((pair.get::<i64>("b")?, pair.call::<i64>("sum", ())?), (2, 3));
    assert_eq!(pair.set("a", 5).unwrap_err().kind(), "AttributeError");
    let echo = dlbridge::get_global_func("testing.echo").expect("the library registers it");
    assert_eq!(echo.call::<ForeignObject>((&pair,))?.class().key(), "testing.TestIntPair");

    let table = BTreeMap::from([("key".to_owned(), 1)]);
    let fields = [("v_map", Value::new(table.clone())?), ("v_array", Value::new([&pair])?)];
    let derived =
        ForeignClass::named("testing.TestObjectDerived")?.construct_with_keywords((), fields)?;
    derived.set("v_i64", 7)?;
    assert_eq!(derived.call::<i64>("add_i64", (1,))?, 8);
    assert_eq!(derived.get::<BTreeMap<String, i32>>("v_map")?, table);
    assert_eq!(derived.set("v_i64", "text").unwrap_err().kind(), "TypeError");
    assert_eq!(ForeignClass::named("testing.Absent").unwrap_err().kind(), "ValueError");
    Ok(())
}
